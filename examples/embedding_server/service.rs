//! The routes, and the way from a request to the scheduler.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use consort::models::{Encoding, TextEmbedder, Tokens};
use consort::{Batcher, Batching, Job, Priority, Scheduler};
use futures_lite::StreamExt;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{JoinSet, spawn_blocking};

use crate::api::{Inputs, MAX_BODY_BYTES, Refusal, Request};
use crate::metrics::Metrics;
use crate::{Options, Outcome};

/// The batcher gathers *pieces* of requests: one text, or several with no more tokens than this between them.
const PIECE_TOKENS: usize = 256;
/// How many pieces of one request are in the scheduler at once, so that a large one leaves room for others.
pub(crate) const PIECES_AT_ONCE: usize = 4;

type Piece = Vec<Encoding>;

pub(crate) struct Service {
    model: String,
    inputs: Inputs,
    timeout: Duration,
    pool: Scheduler<TextEmbedder>,
    batcher: Batcher<TextEmbedder, Piece, Vec<f32>>,
    /// Bounds the requests of each priority from before their bodies are read.
    places: [Arc<Semaphore>; 3],
    metrics: Metrics,
}

impl Service {
    pub(crate) fn new(options: &Options, inputs: Inputs, pool: Scheduler<TextEmbedder>) -> Outcome<Self> {
        let batching = Batching::new(options.batch_size, Duration::from_millis(options.batch_delay_ms));
        let batcher = pool.batcher(batching, |model, pieces: &[Piece]| {
            let _span = tracing::info_span!("embed", pieces = pieces.len()).entered();
            let texts = pieces.concat();
            let vectors = model.embed(&Tokens::new(&texts, model.device())?)?.to_vec::<f32>()?;
            let mut rows = vectors.chunks(vectors.len() / texts.len());
            Ok(pieces.iter().map(|piece| rows.by_ref().take(piece.len()).flatten().copied().collect()).collect())
        })?;
        let (model, timeout) = (options.model.clone(), Duration::from_secs(options.timeout));
        let places = std::array::from_fn(|_| Arc::new(Semaphore::new(options.capacity)));
        Ok(Self { model, inputs, timeout, pool, batcher, places, metrics: Metrics::default() })
    }

    pub(crate) fn routes(self) -> Router {
        Router::new()
            .route("/v1/embeddings", post(embeddings))
            .route("/health", get(health))
            .route("/metrics", get(metrics))
            .fallback(async || Refusal(StatusCode::NOT_FOUND, "there are /v1/embeddings, /health and /metrics".into()))
            .with_state(Arc::new(self))
    }

    fn admit(&self, headers: &HeaderMap) -> Result<(Priority, OwnedSemaphorePermit), Refusal> {
        let named = headers.get("x-priority").map(|name| String::from_utf8_lossy(name.as_bytes()).parse::<Priority>());
        let priority = named
            .transpose()
            .map_err(|cause| Refusal(StatusCode::BAD_REQUEST, format!("X-Priority: {cause}")))?
            .unwrap_or_default();
        let overloaded = |_| {
            Refusal(StatusCode::SERVICE_UNAVAILABLE, format!("overloaded: too many requests of {priority} priority"))
        };
        Ok((priority, self.places[priority as usize].clone().try_acquire_owned().map_err(overloaded)?))
    }

    /// If the client disconnects, axum drops this future, and that cancels whatever it has queued.
    async fn answer(self: Arc<Self>, headers: HeaderMap, body: Body) -> Result<Response, Refusal> {
        let admission = self.admit(&headers);
        let (body, service) = (read(body, admission.is_ok()).await, self.clone());
        let ((priority, place), body) = (admission?, body?);
        // Text is slow to handle, so it stays off the threads that answer health checks.
        let (request, _place) = spawn_blocking(move || (Request::parse(&body, &service.inputs), place)).await?;
        let (request, job, mut vectors) = (request?, Job::new().priority(priority), Vec::new());
        for pieces in pieces(&request.texts).chunks(PIECES_AT_ONCE) {
            let submit = |(number, piece): (usize, &Piece)| {
                let answer = self.batcher.submit(&job, piece.clone());
                async move { (number, answer.await) }
            };
            let mut answers = pieces.iter().enumerate().map(submit).collect::<JoinSet<_>>().join_all().await;
            answers.sort_by_key(|(number, _)| *number);
            answers.into_iter().try_for_each(|(_, answer)| answer.map(|answer| vectors.extend(answer)))?;
        }
        Ok(spawn_blocking(move || request.answer(&self.model, &vectors)).await?)
    }
}

/// Reads even a body that is not kept, since a client that is cut off while it sends never sees the refusal.
async fn read(body: Body, keep: bool) -> Result<Vec<u8>, Refusal> {
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
    while let Some(chunk) = chunks.next().await.filter(|_| length <= 64 * MAX_BODY_BYTES) {
        let chunk = chunk.map_err(|cause| Refusal(StatusCode::BAD_REQUEST, format!("the body is cut off: {cause}")))?;
        length += chunk.len();
        bytes.extend_from_slice(if keep && length <= MAX_BODY_BYTES { &chunk } else { &[] });
    }
    let too_large =
        Refusal(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is past the limit of {MAX_BODY_BYTES} bytes"));
    if length <= MAX_BODY_BYTES { Ok(bytes) } else { Err(too_large) }
}

impl From<tokio::task::JoinError> for Refusal {
    fn from(error: tokio::task::JoinError) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

fn pieces(texts: &[Encoding]) -> Vec<Piece> {
    let (mut pieces, mut tokens) = (Vec::<Piece>::new(), 0);
    for text in texts {
        match pieces.last_mut().filter(|_| tokens + text.ids.len() <= PIECE_TOKENS) {
            Some(piece) => piece.push(text.clone()),
            None => {
                pieces.push(vec![text.clone()]);
                tokens = 0;
            }
        }
        tokens += text.ids.len();
    }
    pieces
}

async fn embeddings(State(service): State<Arc<Service>>, headers: HeaderMap, body: Body) -> Response {
    let (start, limit) = (Instant::now(), service.timeout);
    let late = |_| Err(Refusal(StatusCode::GATEWAY_TIMEOUT, format!("the request timed out after {limit:?}")));
    let response =
        tokio::time::timeout(limit, service.clone().answer(headers, body)).await.unwrap_or_else(late).into_response();
    service.metrics.count(response.status(), start.elapsed());
    response
}

async fn health(State(service): State<Arc<Service>>) -> impl IntoResponse {
    let devices = service.pool.status();
    let (code, status) = match devices.iter().filter(|device| device.problem.is_none()).count() {
        0 => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        working if working < devices.len() => (StatusCode::OK, "degraded"),
        _ => (StatusCode::OK, "ok"),
    };
    (code, Json(json!({"status": status, "devices": devices})))
}

async fn metrics(State(service): State<Arc<Service>>) -> impl IntoResponse {
    let text = service.metrics.render(&service.pool.status(), &consort::statuses());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}
