//! What an answer must fit, and the limits on that when a client sends it.
//!
//! llguidance limits its own work, but not within one regular expression or one object, where the work can grow
//! with the square of the size.

use serde_json::Value as Json;

use crate::error::{Error, Result};

const MAX_GRAMMAR_BYTES: usize = 16 << 10;
const MAX_PATTERN_BYTES: usize = 4 << 10;
const MAX_KEYS: usize = 512;

/// What an answer must fit. The limits on its size make it safe to take from a client.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AnswerFormat {
    /// Any text.
    #[default]
    Text,
    /// JSON that fits this schema, of up to 256 KiB, with 512 keys in an object and 4 KiB in a pattern.
    JsonSchema(Json),
    /// Text that fits this grammar in GBNF or Lark, of up to 16 KiB. It describes the whole reply, which then has
    /// neither reasoning nor tool calls.
    Grammar(String),
}

pub fn check_grammar(source: &str) -> Result<()> {
    match source.len() {
        ..=MAX_GRAMMAR_BYTES => Ok(()),
        _ => Err(Error::Invalid(format!("a grammar may have at most {MAX_GRAMMAR_BYTES} bytes"))),
    }
}

pub fn check_schema(schema: &Json) -> Result<()> {
    let too_large = |what: String| Err(Error::Invalid(format!("a schema may have at most {what}")));
    let required = schema["required"].as_array().map_or(0, Vec::len);
    if schema.as_object().is_some_and(|object| object.len().max(required) > MAX_KEYS) {
        return too_large(format!("{MAX_KEYS} keys in an object"));
    }
    schema.as_array().into_iter().flatten().try_for_each(check_schema)?;
    schema.as_object().into_iter().flatten().try_for_each(|(key, value)| {
        // The keys of `patternProperties` are patterns too.
        match value.as_str().filter(|_| key == "pattern").unwrap_or(key).len() {
            ..=MAX_PATTERN_BYTES => check_schema(value),
            _ => too_large(format!("{MAX_PATTERN_BYTES} bytes in a pattern or a key")),
        }
    })
}
