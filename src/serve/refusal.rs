//! Errors in the shape of OpenAI's API.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::{Error, ErrorKind};

/// A message quotes no more of a request than this.
const MAX_MESSAGE_BYTES: usize = 1024;

pub(super) type Answer<T> = Result<T, Refusal>;

#[derive(Debug)]
pub(super) struct Refusal {
    status: StatusCode,
    message: String,
    /// The parameter that is at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

fn shortened(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES));
    text
}

impl Refusal {
    pub(super) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: shortened(message.to_string()), param: None, code: None }
    }

    pub(super) fn bad(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// A parameter has a value that cannot be used.
    pub(super) fn of(param: &str, cause: impl std::fmt::Display) -> Self {
        Self::bad(format!("{param}: {cause}")).about(param)
    }

    pub(super) fn unsupported(param: &str) -> Self {
        Self::bad(format!("the parameter {param} is not supported")).about(param).code("unsupported_parameter")
    }

    pub(super) fn token_ids(param: &str) -> Self {
        Self::of(
            param,
            "token ids may be another vocabulary's; send text, or start the server with --token-ids if they are this model's own",
        )
    }

    pub(super) fn about(self, param: &str) -> Self {
        Self { param: Some(shortened(param.into())), ..self }
    }

    pub(super) fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(super) fn body(&self) -> Value {
        let kind = if self.status.is_client_error() { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

/// For an error of work that was accepted.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let status = match error.kind() {
            Overloaded | OutOfMemory | DeviceLost | Cancelled => StatusCode::SERVICE_UNAVAILABLE,
            Timeout => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.status, advice, Json(self.body())).into_response()
    }
}
