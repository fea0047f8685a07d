//! The routes, and what every request to a model has in common.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};
use tracing::Instrument;

use super::admission::{self, Admission, Place};
use super::catalog::{self, Catalog};
use super::completions::Api;
use super::connections::{Activity, Busy};
use super::fields::Fields;
use super::metrics::Metrics;
use super::refusal::{Answer, Refusal};
use super::{ModelKind, ServerOptions, choices, classify, embeddings, rerank};
use crate::Priority;

const ROUTES: &str =
    "/v1/chat/completions, /v1/completions, /v1/embeddings, /v1/rerank, /v1/classify, /v1/models, /health and /metrics";

pub(super) struct Service {
    pub catalog: Catalog,
    pub options: ServerOptions,
    pub admission: Admission,
    pub metrics: Metrics,
    started: u64,
}

impl Service {
    pub(super) fn new(catalog: Catalog, options: ServerOptions) -> Self {
        Self {
            catalog,
            admission: Admission::new(options.capacity),
            options,
            metrics: Metrics::default(),
            started: unix_time(),
        }
    }
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// A route that runs a model.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Route {
    Chat,
    Completions,
    Embeddings,
    Rerank,
    Classify,
}

impl Route {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Embeddings => "/v1/embeddings",
            Self::Rerank => "/v1/rerank",
            Self::Classify => "/v1/classify",
        }
    }

    fn kind(self) -> ModelKind {
        match self {
            Self::Chat | Self::Completions => ModelKind::Generation,
            Self::Embeddings => ModelKind::Embedding,
            Self::Rerank => ModelKind::Reranking,
            Self::Classify => ModelKind::Classification,
        }
    }
}

/// A request to a model that has been let in, and whose body has been read.
pub(super) struct Call {
    pub start: Instant,
    limit: Duration,
    body: Vec<u8>,
    /// That of its `X-Priority`.
    named_priority: Option<Priority>,
    place: Place,
    _busy: Busy,
}

impl Call {
    pub(super) fn priority(&self) -> Priority {
        self.place.priority
    }

    pub(super) fn time_left(&self) -> Duration {
        self.limit.saturating_sub(self.start.elapsed())
    }

    /// Parsing may go over each byte of the body up to `repeats` times.
    pub(super) async fn parse<T: Send + 'static>(
        &mut self,
        service: &Arc<Service>,
        repeats: usize,
        parse: impl FnOnce(&Service, Fields) -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        let body = std::mem::take(&mut self.body);
        let owner = service.clone();
        service
            .admission
            .compute(self.priority(), body.len() * repeats, move || parse(&owner, Fields::parse(&body)?))
            .await
    }

    /// Takes the place that the body calls for: at the priority of its header or else this one, for so many choices.
    pub(super) fn readmit(self, service: &Service, priority: Priority, count: usize) -> Answer<Self> {
        let place = service.admission.exchange(self.place, self.named_priority.unwrap_or(priority), count)?;
        Ok(Self { place, ..self })
    }
}

pub(super) fn router(service: Arc<Service>) -> Router {
    let runs =
        |route: Route| post(move |State(service), Extension(activity), request| run(route, service, activity, request));
    let routes = [Route::Chat, Route::Completions, Route::Embeddings, Route::Rerank, Route::Classify];
    let router = routes.into_iter().fold(Router::new(), |router, route| router.route(route.path(), runs(route)));
    router
        .route("/v2/rerank", runs(Route::Rerank))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .fallback(async || Refusal::new(StatusCode::NOT_FOUND, format!("there are {ROUTES}")))
        .method_not_allowed_fallback(async || {
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method")
        })
        .layer(from_fn_with_state(service.clone(), authorize))
        .with_state(service)
}

async fn authorize(
    State(service): State<Arc<Service>>,
    Extension(activity): Extension<Arc<Activity>>,
    request: Request,
    next: Next,
) -> Response {
    activity.note_progress();
    let Some(key) = service.options.api_key.as_ref().filter(|_| request.uri().path() != "/health") else {
        return next.run(request).await;
    };
    let offered = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    if offered.is_some_and(|(scheme, offered)| {
        scheme.eq_ignore_ascii_case("bearer") && key.matches(offered.trim().as_bytes())
    }) {
        return next.run(request).await;
    }
    drop(
        tokio::time::timeout(service.options.idle_timeout, admission::read(request.into_body(), false, &activity))
            .await,
    );
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    Refusal::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key").into_response()
}

async fn run(route: Route, service: Arc<Service>, activity: Arc<Activity>, request: Request) -> Response {
    let start = Instant::now();
    let limit = service.options.timeout_of(route.kind());
    let answer = async {
        // A place is taken before the body is kept, which bounds the memory of the bodies too.
        let admitted = admission::named_priority(request.headers()).and_then(|named| {
            let priority = named.unwrap_or(service.catalog.priority_of(route.kind()));
            let body_may_decide = named.is_none() && route.kind() == ModelKind::Generation;
            let place = if body_may_decide {
                service.admission.admit_undecided(priority)
            } else {
                service.admission.admit(priority, 1)
            };
            Ok((named, place?))
        });
        let body = admission::read(request.into_body(), admitted.is_ok(), &activity).await;
        let (named_priority, place) = admitted?;
        let call = Call { start, limit, body: body?, named_priority, place, _busy: activity.busy() };
        match route {
            Route::Chat => choices::answer(Api::Chat, service.clone(), call).await,
            Route::Completions => choices::answer(Api::Completions, service.clone(), call).await,
            Route::Embeddings => embeddings::answer(service.clone(), call).await,
            Route::Rerank => rerank::answer(service.clone(), call).await,
            Route::Classify => classify::answer(service.clone(), call).await,
        }
    };
    let late = |_| Err(Refusal::new(StatusCode::GATEWAY_TIMEOUT, format!("the request timed out after {limit:?}")));
    let answer = tokio::time::timeout(limit, answer.instrument(tracing::info_span!("request", route = route.path())));
    let response = answer.await.unwrap_or_else(late).into_response();
    service.metrics.count_request(route, response.status(), start.elapsed());
    response
}

fn description(service: &Service, name: &str) -> Value {
    json!({"id": name, "object": "model", "created": service.started, "owned_by": "consort"})
}

async fn models(State(service): State<Arc<Service>>) -> Json<Value> {
    let data: Vec<Value> = service.catalog.names.iter().map(|name| description(&service, name)).collect();
    Json(json!({"object": "list", "data": data}))
}

async fn model(State(service): State<Arc<Service>>, name: Result<Path<String>, PathRejection>) -> Answer<Json<Value>> {
    let names: Vec<&str> = service.catalog.names.iter().map(String::as_str).collect();
    let number = catalog::find(&names, &name.map_err(Refusal::bad)?)?;
    Ok(Json(description(&service, names[number])))
}

async fn health(State(service): State<Arc<Service>>) -> impl IntoResponse {
    let devices = service.catalog.replicas();
    let (code, status) = match devices.iter().filter(|device| device.problem.is_none()).count() {
        0 => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        working if working < devices.len() => (StatusCode::OK, "degraded"),
        _ => (StatusCode::OK, "ok"),
    };
    (code, Json(json!({"status": status, "devices": devices})))
}

async fn metrics(State(service): State<Arc<Service>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], super::metrics::render(&service))
}
