//! A refusal or a failure, in a shape that OpenAI's and Anthropic's clients both read.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use gruffle::Error;
use serde_json::{Value as Json, json};

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    code: Option<&'static str>,
}

pub type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn context_overflow(tokens: usize, context: usize) -> Self {
        let message = format!("the prompt has {tokens} tokens, but the context holds {context}");
        Self { code: Some("context_length_exceeded"), ..Self::invalid(message) }
    }

    pub fn engine_stopped() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped")
    }

    pub fn to_json(&self) -> Json {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        json!({ "type": "error", "error": { "type": kind, "message": self.message, "param": null, "code": self.code } })
    }
}

/// Refuses the request unless `condition` holds.
pub fn demand(condition: bool, message: impl Into<String>) -> Result<()> {
    if condition { Ok(()) } else { Err(ApiError::invalid(message)) }
}

/// An error from checking a request is the request's fault.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self::invalid(error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        tracing::debug!("answered {}: {}", self.status, self.message.escape_debug());
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry, axum::Json(self.to_json())).into_response()
    }
}
