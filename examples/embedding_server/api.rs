//! Requests, answers and errors in the shape of OpenAI's embeddings API.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use consort::ErrorKind;
use consort::models::{Encoding, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) const MAX_BODY_BYTES: usize = 2 << 20;
const MAX_INPUTS: usize = 2048;
const MAX_TOKENS: usize = 8192;
const MAX_TEXT_BYTES: usize = 128 << 10;

pub(crate) struct Refusal(pub StatusCode, pub String);

fn bad(message: impl ToString) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, message.to_string())
}

impl From<consort::Error> for Refusal {
    fn from(error: consort::Error) -> Self {
        use ErrorKind::*;
        let status = match error.kind() {
            Overloaded | OutOfMemory | DeviceLost | Cancelled => StatusCode::SERVICE_UNAVAILABLE,
            Timeout => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(status, message) = self;
        let kind = if status.is_client_error() { "invalid_request_error" } else { "server_error" };
        let retry = (status == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
        (status, retry, Json(json!({"error": {"message": message, "type": kind, "param": null, "code": null}})))
            .into_response()
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "input must be a string, a list of token ids, or a list of either")]
enum Input {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Float,
    Base64,
}

/// Other fields, `model` among them, are ignored.
#[derive(Deserialize)]
struct Body {
    input: Input,
    encoding_format: Option<Format>,
    dimensions: Option<usize>,
}

/// What requests are checked against.
pub(crate) struct Inputs {
    pub tokenizer: Tokenizer,
    pub vocabulary: usize,
    pub dimensions: usize,
}

/// A request that has been checked and cut into tokens.
pub(crate) struct Request {
    pub texts: Vec<Encoding>,
    format: Format,
}

impl Request {
    pub(crate) fn parse(body: &[u8], inputs: &Inputs) -> Result<Self, Refusal> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(body);
        if malformed {
            return Err(bad("the body is not UTF-8"));
        }
        let Body { input, encoding_format, dimensions } = serde_json::from_str(&text).map_err(bad)?;
        if dimensions.is_some_and(|dimensions| dimensions != inputs.dimensions) {
            return Err(bad(format!("this model's vectors have {} dimensions", inputs.dimensions)));
        }
        let count = match &input {
            Input::Texts(texts) => texts.len(),
            Input::TokenLists(lists) => lists.len(),
            Input::Text(_) | Input::Tokens(_) => 1,
        };
        if !(1..=MAX_INPUTS).contains(&count) {
            return Err(bad(format!("input must have 1 to {MAX_INPUTS} texts, not {count}")));
        }
        let encode = |text: String| match text.len() {
            0 => Ok(Encoding::default()),
            1..=MAX_TEXT_BYTES => inputs.tokenizer.encode(&text).map_err(bad),
            bytes => Err(bad(format!("a text of {bytes} bytes is past the limit of {MAX_TEXT_BYTES}"))),
        };
        let mut texts = match input {
            Input::Text(text) => vec![encode(text)?],
            Input::Texts(texts) => texts.into_iter().map(encode).collect::<Result<_, _>>()?,
            Input::Tokens(tokens) => vec![tokens.into()],
            Input::TokenLists(lists) => lists.into_iter().map(Encoding::from).collect(),
        };
        for (index, text) in texts.iter_mut().enumerate() {
            fit(text, inputs).map_err(|cause| bad(format!("input {index} {cause}")))?;
        }
        Ok(Self { texts, format: encoding_format.unwrap_or(Format::Float) })
    }

    /// `vectors` has one for each text, end to end.
    pub(crate) fn answer(&self, model: &str, vectors: &[f32]) -> Response {
        #[derive(serde::Serialize)]
        #[serde(untagged)]
        enum Vector<'a> {
            Float(&'a [f32]),
            Base64(String),
        }

        #[derive(serde::Serialize)]
        struct Item<'a> {
            object: &'a str,
            index: usize,
            embedding: Vector<'a>,
            truncated: bool,
        }

        #[derive(serde::Serialize)]
        struct List<'a> {
            object: &'a str,
            data: Vec<Item<'a>>,
            model: &'a str,
            usage: Value,
        }

        let item = |(index, (vector, text)): (usize, (_, &Encoding))| {
            let bytes = |vector: &[f32]| vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
            let embedding = match self.format {
                Format::Float => Vector::Float(vector),
                Format::Base64 => Vector::Base64(BASE64_STANDARD.encode(bytes(vector))),
            };
            Item { object: "embedding", index, embedding, truncated: text.cut > 0 }
        };
        let data = vectors.chunks(vectors.len() / self.texts.len()).zip(&self.texts).enumerate().map(item).collect();
        let tokens: usize = self.texts.iter().map(|text| text.ids.len()).sum();
        Json(List { object: "list", data, model, usage: json!({"prompt_tokens": tokens, "total_tokens": tokens}) })
            .into_response()
    }
}

/// Token ids are cut to the model's window as the tokenizer cuts a text: the token that ends them is kept.
fn fit(text: &mut Encoding, inputs: &Inputs) -> Result<(), String> {
    let count = text.ids.len();
    match (count + text.cut, text.ids.iter().find(|&&id| id as usize >= inputs.vocabulary)) {
        (0, _) => return Err("is empty".into()),
        (whole, _) if whole > MAX_TOKENS => return Err(format!("has {whole} tokens, past the limit of {MAX_TOKENS}")),
        (_, Some(id)) => return Err(format!("has the token {id}, but the model has only {}", inputs.vocabulary)),
        _ => {}
    }
    if let Some(window) = inputs.tokenizer.max_length().filter(|&window| count > window) {
        text.cut = text.ids.drain(window - 1..count - 1).count();
    }
    Ok(())
}
