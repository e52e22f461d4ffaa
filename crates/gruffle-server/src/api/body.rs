//! A request's JSON, within limits.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::error::{ApiError, Result, demand};

pub const MAX_BYTES: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// An object whose nulls are gone, since clients send null for "not set". serde_json limits its nesting.
pub struct Body(Json);

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let too_slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
        let bytes =
            tokio::time::timeout(PATIENCE, Bytes::from_request(request, state)).await.map_err(too_slow)?;
        let bytes = bytes.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::new(status, format!("the body is larger than {} MiB", MAX_BYTES >> 20))
            }
            status => ApiError::new(status, rejection.body_text()),
        })?;
        // A file that Windows saved, sent with `curl -d @file`, starts with a byte order mark.
        let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
        let not_json = |error| ApiError::invalid(format!("the body is not a JSON object in UTF-8: {error}"));
        let mut fields: Map<String, Json> = serde_json::from_slice(bytes).map_err(not_json)?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields.into()))
    }
}

impl Body {
    /// Reads the fields that `T` knows. Clients send many more that change nothing, such as `user`.
    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| ApiError::invalid(error.to_string()))
    }

    pub fn get(&self, name: &str) -> Option<&Json> {
        self.0.get(name)
    }

    /// Refuses fields that would change the answer, unless they have the value beside them, which does not.
    pub fn refuse(&self, fields: &[(&str, Json)]) -> Result<()> {
        fields.iter().try_for_each(|(name, neutral)| {
            let is_neutral =
                |value: &Json| value == neutral || value.is_number() && value.as_f64() == neutral.as_f64();
            demand(self.get(name).is_none_or(is_neutral), format!("{name} is not supported"))
        })
    }
}
