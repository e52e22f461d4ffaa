//! A request's JSON, within limits.

use std::borrow::Cow;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::surrogates;
use crate::error::{ApiError, Result, demand};
use crate::guard::KeyIndex;
use crate::log::LogLine;

/// An agent sends every screenshot of its history again, so this is as much as Anthropic allows.
pub const MAX_BYTES: usize = 32 << 20;
/// A parsed value takes up to 80 times its text, so only long strings may fill a body.
const MAX_BYTES_OUTSIDE_STRINGS: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// An object whose nulls are gone, since clients send null for "not set". serde_json limits its nesting.
pub struct Body {
    fields: Json,
    /// The body as it was sent.
    text: Bytes,
    /// The API key that the request came with, if the server has any.
    pub key: Option<KeyIndex>,
    pub log: Option<LogLine>,
}

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let key = request.extensions().get().copied();
        let log = request.extensions().get().cloned();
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
        let text = bytes.slice_ref(bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes));
        let text = match surrogates::mend(&text) {
            Cow::Borrowed(_) => text,
            Cow::Owned(mended) => mended.into(),
        };
        if bytes_outside_strings(&text) > MAX_BYTES_OUTSIDE_STRINGS {
            let why =
                format!("the body has over {} MiB outside its strings", MAX_BYTES_OUTSIDE_STRINGS >> 20);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        let not_json = |error| ApiError::invalid(format!("the body is not a JSON object in UTF-8: {error}"));
        let fields = serde_json::from_slice(&text).map_err(not_json)?;
        Ok(Self { text, log, ..Self::new(fields, key) })
    }
}

fn bytes_outside_strings(json: &[u8]) -> usize {
    let (mut bytes, mut in_string, mut count) = (json.iter(), false, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' if in_string => _ = bytes.next(),
            b'"' => in_string = !in_string,
            _ => {}
        }
        count += usize::from(!in_string);
    }
    count
}

impl Body {
    pub fn new(mut fields: Map<String, Json>, key: Option<KeyIndex>) -> Self {
        // llama-server takes the fields that a protocol lacks in this object.
        if let Some(Json::Object(extra)) = fields.remove("extra_params") {
            fields.extend(extra);
        }
        fields.retain(|_, value| !value.is_null());
        Self { fields: fields.into(), text: Bytes::new(), key, log: None }
    }

    /// Reads the fields that `T` knows. Clients send many more that change nothing, such as `user`.
    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_path_to_error::deserialize(&self.fields).map_err(|error| ApiError::invalid(error.to_string()))
    }

    /// Reads fields from the body's own text, so that a `RawValue` among them keeps every digit of its numbers.
    pub fn read_raw<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&self.text))
            .map_err(|error| ApiError::invalid(error.to_string()))
    }

    /// Finds a field that is not null, by a name or by a path such as `text.verbosity`.
    pub fn get(&self, path: &str) -> Option<&Json> {
        path.split('.')
            .try_fold(&self.fields, |object, name| object.get(name))
            .filter(|value| !value.is_null())
    }

    /// Refuses fields that would change the answer, unless they have the neutral value that stands beside them.
    pub fn refuse(&self, fields: &[(&str, Json)]) -> Result<()> {
        fields.iter().try_for_each(|(path, neutral)| {
            self.refuse_unless(path, |value| {
                value == neutral || value.is_number() && value.as_f64() == neutral.as_f64()
            })
        })
    }

    /// Refuses fields that would change the answer, unless they are false or empty.
    pub fn refuse_if_set(&self, paths: &[&str]) -> Result<()> {
        let is_unset = |value: &Json| match value {
            Json::Array(items) => items.is_empty(),
            Json::Object(fields) => fields.is_empty(),
            _ => value == false || value == "",
        };
        paths.iter().try_for_each(|path| self.refuse_unless(path, is_unset))
    }

    pub fn refuse_unless(&self, path: &str, is_neutral: impl Fn(&Json) -> bool) -> Result<()> {
        demand(self.get(path).is_none_or(is_neutral), format!("{path} is not supported"))
    }
}
