//! `/v1/embeddings`, in the shape of OpenAI's API.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::catalog::{Served, choose};
use super::encoder::{Encoder, MAX_TEXTS, MAX_TOKENS, check_size};
use super::fields::{Fields, Input, Inputs};
use super::refusal::{Answer, Refusal};
use super::routes::{Call, Service};
use crate::models::Encoding;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Float,
    Base64,
}

/// A request that has been checked and cut into tokens.
struct Request {
    model: usize,
    texts: Vec<Encoding>,
    format: Format,
    dimensions: usize,
}

pub(super) async fn answer(service: Arc<Service>, mut call: Call) -> Answer<Response> {
    let request = call.parse(&service, 1, Request::parse).await?;
    let served = &service.catalog.embedders[request.model];
    let call = call.readmit(&service, served.priority, 1)?;
    let id = format!("embd-{}", uuid::Uuid::new_v4().simple());
    let vectors = served.model.rows(&id, &request.texts, call.priority()).await?;
    service.metrics.count_tokens(&served.name, request.tokens(), 0);
    let owner = service.clone();
    let write = move |vectors: Vec<f32>| request.response(&owner.catalog.embedders[request.model], vectors);
    let response = service.admission.compute(call.priority(), vectors.len(), move || Ok(write(vectors))).await?;
    Ok(([("x-request-id", id)], response).into_response())
}

impl Request {
    fn parse(service: &Service, mut fields: Fields) -> Answer<Self> {
        let options = &service.options;
        let name = fields.optional::<Value>("model")?;
        let model = choose(&service.catalog.embedders, name.as_ref().and_then(Value::as_str), "embeddings")?;
        let served = &service.catalog.embedders[model];
        let inputs = fields.required::<Inputs>("input")?.into_list("input", MAX_TEXTS, options.accept_token_ids)?;
        let format = fields.optional("encoding_format")?.unwrap_or(Format::Float);
        let dimensions = fields.number("dimensions", 1..=served.model.width)?.unwrap_or(served.model.width);
        fields.ignore(&["user"]);
        if !options.ignore_unknown_parameters {
            fields.finish()?;
        }
        let encode = |(index, input)| {
            encode(input, served).map_err(|cause| Refusal::bad(format!("input {index} {cause}")).about("input"))
        };
        Ok(Self {
            model,
            texts: inputs.into_iter().enumerate().map(encode).collect::<Answer<_>>()?,
            format,
            dimensions,
        })
    }

    fn tokens(&self) -> usize {
        self.texts.iter().map(|text| text.ids.len()).sum()
    }

    /// `vectors` has one for each text, end to end.
    fn response(&self, served: &Served<Encoder>, mut vectors: Vec<f32>) -> Response {
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Vector<'a> {
            Float(&'a [f32]),
            Base64(String),
        }

        #[derive(Serialize)]
        struct Item<'a> {
            object: &'a str,
            index: usize,
            embedding: Vector<'a>,
            truncated: bool,
        }

        #[derive(Serialize)]
        struct List<'a> {
            object: &'a str,
            data: Vec<Item<'a>>,
            model: &'a str,
            usage: Value,
        }

        let mut data = Vec::new();
        for (index, (vector, text)) in vectors.chunks_mut(served.model.width).zip(&self.texts).enumerate() {
            let vector = shortened(vector, self.dimensions);
            let bytes = || vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
            let embedding = match self.format {
                Format::Float => Vector::Float(vector),
                Format::Base64 => Vector::Base64(BASE64_STANDARD.encode(bytes())),
            };
            data.push(Item { object: "embedding", index, embedding, truncated: text.cut > 0 });
        }
        let usage = json!({"prompt_tokens": self.tokens(), "total_tokens": self.tokens()});
        Json(List { object: "list", data, model: &served.name, usage }).into_response()
    }
}

/// The first values of a vector. If any are left out, the rest are scaled to a length of 1, as in OpenAI's API.
fn shortened(vector: &mut [f32], dimensions: usize) -> &[f32] {
    let (kept, dropped) = vector.split_at_mut(dimensions);
    if !dropped.is_empty() {
        let length = kept.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        kept.iter_mut().for_each(|value| *value /= length);
    }
    kept
}

/// Token ids are cut to the model's window as the tokenizer cuts a text: the token that ends them is kept.
fn encode(input: Input, served: &Served<Encoder>) -> Result<Encoding, String> {
    let tokenizer = &served.model.tokenizer;
    let mut text = match input {
        Input::Text(text) if text.is_empty() => Encoding::default(),
        Input::Text(text) => {
            check_size(&text)?;
            tokenizer.encode(&text).map_err(|cause| format!("cannot be tokenized: {cause}"))?
        }
        Input::Tokens(ids) => ids.into(),
    };
    let count = text.ids.len();
    let most = MAX_TOKENS.max(tokenizer.max_length().unwrap_or(0));
    match (count + text.cut, text.ids.iter().find(|&&id| id as usize >= served.vocabulary)) {
        (0, _) => return Err("is empty".into()),
        (whole, _) if whole > most => return Err(format!("has {whole} tokens, past the limit of {most}")),
        (_, Some(id)) => return Err(format!("has the token {id}, but the model has only {}", served.vocabulary)),
        _ => {}
    }
    if let Some(window) = tokenizer.max_length().filter(|&window| count > window) {
        text.cut = text.ids.drain(window - 1..count - 1).count();
    }
    Ok(text)
}
