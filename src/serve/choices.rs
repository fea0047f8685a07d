//! Generates a request's choices, and writes them in the shapes of OpenAI's API: at the end, or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use serde_json::{Value, json};

use super::completions::{Api, Request};
use super::refusal::{Answer, Refusal};
use super::routes::{Call, Service, unix_time};
use crate::models::{FinishReason, PieceStream};
use crate::{Job, Result};

/// What one choice has added.
struct Update {
    index: usize,
    text: String,
    tokens: usize,
    cached_tokens: usize,
    finish: Option<FinishReason>,
}

/// The updates of one choice. The last has its finish or an error.
fn updates(index: usize, pieces: PieceStream) -> BoxStream<'static, Result<Update>> {
    let next = move |pieces: Option<PieceStream>| async move {
        let mut pieces = pieces?;
        let piece = pieces.next().await.transpose();
        let update = piece.map(|piece| Update {
            index,
            tokens: piece.iter().count(),
            text: piece.map(|piece| piece.text).unwrap_or_default(),
            cached_tokens: pieces.cached_tokens(),
            finish: pieces.finish_reason(),
        });
        let goes_on = update.as_ref().is_ok_and(|update| update.finish.is_none());
        Some((update, goes_on.then_some(pieces)))
    };
    stream::unfold(Some(pieces), next).boxed()
}

/// The choices of one request, as they are generated. Dropping it cancels them.
struct Choices {
    api: Api,
    request: Request,
    service: Arc<Service>,
    /// It keeps the request's place, and its connection.
    call: Call,
    id: String,
    created: u64,
    updates: SelectAll<BoxStream<'static, Result<Update>>>,
    has_begun: Vec<bool>,
    new_tokens: usize,
    cached_tokens: usize,
    last_token: Option<Instant>,
}

pub(super) async fn answer(api: Api, service: Arc<Service>, mut call: Call) -> Answer<Response> {
    let request = call.parse(&service, 1, move |service, fields| Request::parse(api, service, fields)).await?;
    let served = &service.catalog.writers[request.model];
    let count = request.prompts.len() * request.choices;
    let call = call.readmit(&service, request.priority.unwrap_or(served.priority), count)?;
    let id = format!("{}-{}", if api == Api::Chat { "chatcmpl" } else { "cmpl" }, uuid::Uuid::new_v4().simple());
    let job = Job::new().name(id.as_str()).priority(call.priority()).timeout(call.time_left());
    let mut all = SelectAll::new();
    for index in 0..count {
        let prompt = &request.prompts[index / request.choices];
        let mut options = prompt.options.clone();
        options.seed = options.seed.wrapping_add((index % request.choices) as u64);
        all.push(updates(index, served.model.generator.generate(&job, &prompt.ids, &options).map_err(Refusal::bad)?));
    }
    let choices = Choices {
        api,
        request,
        service,
        call,
        id,
        created: unix_time(),
        updates: all,
        has_begun: vec![false; count],
        new_tokens: 0,
        cached_tokens: 0,
        last_token: None,
    };
    if choices.request.is_streamed { choices.stream().await } else { choices.collect().await }
}

fn reason(finish: FinishReason) -> &'static str {
    if finish == FinishReason::Length { "length" } else { "stop" }
}

fn event(data: impl std::fmt::Display) -> String {
    format!("data: {data}\n\n")
}

impl Choices {
    fn model(&self) -> &str {
        &self.service.catalog.writers[self.request.model].name
    }

    /// The next update, and whether it is its choice's first.
    async fn next(&mut self) -> Answer<Option<(Update, bool)>> {
        let Some(mut update) = self.updates.next().await.transpose()? else { return Ok(None) };
        let is_first = !std::mem::replace(&mut self.has_begun[update.index], true);
        let prompt = &self.request.prompts[update.index / self.request.choices];
        let opens_prompt = is_first && update.index % self.request.choices == 0;
        if is_first {
            update.text.insert_str(0, &prompt.echo);
        }
        if opens_prompt {
            self.cached_tokens += update.cached_tokens;
        }
        self.new_tokens += update.tokens;
        let metrics = &self.service.metrics;
        metrics.count_tokens(self.model(), if opens_prompt { prompt.ids.len() } else { 0 }, update.tokens);
        match self.last_token.replace(Instant::now()) {
            Some(last) => metrics.time_next_token(self.call.priority(), last.elapsed()),
            None => metrics.time_first_token(self.call.priority(), self.call.start.elapsed()),
        }
        Ok(Some((update, is_first)))
    }

    fn usage(&self) -> Value {
        let prompt_tokens: usize = self.request.prompts.iter().map(|prompt| prompt.ids.len()).sum();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": prompt_tokens + self.new_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }

    fn body(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let object = match (self.api, self.request.is_streamed) {
            (Api::Chat, false) => "chat.completion",
            (Api::Chat, true) => "chat.completion.chunk",
            (Api::Completions, _) => "text_completion",
        };
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.model(), "choices": choices});
        if usage.is_some() || self.request.streams_usage {
            body["usage"] = usage.into();
        }
        body
    }

    async fn collect(mut self) -> Answer<Response> {
        let mut texts = vec![(String::new(), None); self.has_begun.len()];
        while let Some((update, _)) = self.next().await? {
            let (text, finish) = &mut texts[update.index];
            *text += &update.text;
            *finish = update.finish;
        }
        let choice = |(index, (text, finish)): (usize, (String, Option<FinishReason>))| match self.api {
            Api::Chat => {
                choice(index, "message", json!({"role": "assistant", "content": text, "refusal": null}), finish)
            }
            Api::Completions => choice(index, "text", text.into(), finish),
        };
        Ok(Json(self.body(texts.into_iter().enumerate().map(choice).collect(), Some(self.usage()))).into_response())
    }

    /// The status waits for the first token, so that a request that cannot begin gets its own.
    async fn stream(mut self) -> Answer<Response> {
        let first = self.next_events().await?;
        let next = async |choices: Option<Self>| {
            let mut choices = choices?;
            Some(match choices.next_events().await {
                Ok(Some(events)) => (events, Some(choices)),
                Ok(None) => (choices.last_events(), None),
                Err(refusal) => (event(refusal.body()), None),
            })
        };
        let events = stream::iter(first).chain(stream::unfold(Some(self), next)).map(Ok::<_, Infallible>);
        let headers = [(header::CONTENT_TYPE, "text/event-stream; charset=utf-8"), (header::CACHE_CONTROL, "no-cache")];
        Ok((headers, Body::from_stream(events)).into_response())
    }

    /// The events of the next update that shows anything.
    async fn next_events(&mut self) -> Answer<Option<String>> {
        while let Some((Update { index, text, finish, .. }, is_first)) = self.next().await? {
            let mut parts = Vec::new();
            if self.api == Api::Chat {
                parts.extend(
                    is_first.then(|| choice(index, "delta", json!({"role": "assistant", "content": ""}), None)),
                );
                parts.extend((!text.is_empty()).then(|| choice(index, "delta", json!({"content": text}), None)));
                parts.extend(finish.map(|_| choice(index, "delta", json!({}), finish)));
            } else if !text.is_empty() || finish.is_some() {
                parts.push(choice(index, "text", text.into(), finish));
            }
            if !parts.is_empty() {
                return Ok(Some(parts.into_iter().map(|part| event(self.body(vec![part], None))).collect()));
            }
        }
        Ok(None)
    }

    fn last_events(&self) -> String {
        let usage = self.request.streams_usage.then(|| event(self.body(Vec::new(), Some(self.usage()))));
        usage.unwrap_or_default() + &event("[DONE]")
    }
}

fn choice(index: usize, key: &str, content: Value, finish: Option<FinishReason>) -> Value {
    json!({"index": index, key: content, "logprobs": null, "finish_reason": finish.map(reason)})
}
