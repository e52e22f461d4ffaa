//! What a client asks for, whichever protocol it speaks.

use gruffle::Sampling;
use serde_json::Value as Json;

use crate::chat::Chat;
use crate::error::{ApiError, Result, demand};

const MAX_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_SALT_BYTES: usize = 4 << 10;
/// llguidance limits its work, but not within one regular expression or one object, where it can grow with the
/// square of the size.
const MAX_GRAMMAR_BYTES: usize = 16 << 10;
const MAX_PATTERN_BYTES: usize = 4 << 10;
const MAX_KEYS: usize = 512;

pub struct Job {
    pub input: Input,
    pub format: Format,
    pub sampling: Sampling,
    /// Biases for each token of a text.
    pub text_biases: Vec<(String, f32)>,
    pub max_tokens: Option<usize>,
    pub stops: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub shown_tokens: ShownTokens,
    /// Whether a raw prompt's text starts with BOS, if the model uses one.
    pub adds_bos: bool,
    /// Only jobs with equal salts share cached prefixes.
    pub cache_salt: Vec<u8>,
    pub reuses_prefix: bool,
    /// Answers to each prompt.
    pub answers: usize,
    /// How many of the likeliest tokens to report with each token of the answer.
    pub logprobs: Option<usize>,
    /// Whether to report them for the prompt too.
    pub score_prompt: bool,
    pub stream: bool,
}

pub enum Input {
    Chat(Chat),
    Prompts(Vec<Prompt>),
}

#[derive(Clone, serde::Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of token ids")]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    /// llama.cpp's array of both texts and token ids.
    #[serde(skip)]
    Mixed(Vec<PromptPart>),
}

#[derive(Clone, serde::Deserialize)]
#[serde(untagged)]
pub enum PromptPart {
    Text(String),
    Token(u32),
}

/// The control tokens that are spelled out in an answer, where they otherwise leave no text.
pub enum ShownTokens {
    All,
    Named(Vec<String>),
}

/// What an answer's text must fit.
#[derive(Default, PartialEq)]
pub enum Format {
    #[default]
    Text,
    Schema(Json),
    /// In GBNF or in Lark.
    Grammar(String),
}

impl Job {
    /// How many sequences the engine computes for it.
    pub fn sequences(&self) -> usize {
        match &self.input {
            Input::Chat(_) => self.answers,
            Input::Prompts(prompts) => self.answers.saturating_mul(prompts.len()),
        }
    }

    /// Checks the limits that are the same for every server.
    pub fn check(&self) -> Result<()> {
        demand(
            self.logprobs <= Some(MAX_LOGPROBS),
            format!("at most {MAX_LOGPROBS} top logprobs are reported"),
        )?;
        demand(
            self.stops.len() <= MAX_STOPS && self.stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES),
            format!("there may be at most {MAX_STOPS} stop strings, of {MAX_STOP_BYTES} bytes each"),
        )?;
        demand(self.cache_salt.len() <= MAX_SALT_BYTES, "cache_salt must be shorter than 4 KiB")?;
        match &self.format {
            Format::Text => {}
            Format::Schema(schema) => check_schema(schema)?,
            Format::Grammar(source) => {
                demand(
                    source.len() <= MAX_GRAMMAR_BYTES,
                    format!("a grammar may have at most {MAX_GRAMMAR_BYTES} bytes"),
                )?;
            }
        }
        if let Input::Chat(chat) = &self.input {
            chat.tools.iter().try_for_each(|tool| check_schema(&tool.schema()))?;
        }
        Ok(self.sampling.check()?)
    }
}

fn check_schema(schema: &Json) -> Result<()> {
    let too_large = |what: String| Err(ApiError::invalid(format!("a schema may have at most {what}")));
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
