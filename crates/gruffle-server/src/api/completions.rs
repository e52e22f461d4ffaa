//! OpenAI's `/v1/completions`.

use axum::extract::State;
use axum::response::Response;
use gruffle::{Infill, Logprobs};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, json};

use super::body::Body;
use super::fields;
use super::openai::{self, Envelope, StreamOptions};
use super::sampling::Convention;
use crate::answer::{Answer, Choice};
use crate::error::{ApiError, Result, demand};
use crate::job::{Input, Job, Prompt};
use crate::respond::{Frames, Wire, respond};
use crate::service::{MAX_SEQUENCES, Shared};

const ENVELOPE: Envelope = Envelope { id_prefix: "cmpl", object: "text_completion" };
/// OpenAI's default on this route.
const MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
struct Fields {
    prompt: Prompts,
    #[serde(default)]
    suffix: String,
    logprobs: Option<usize>,
    #[serde(default)]
    echo: bool,
    #[serde(default)]
    include_stop_str_in_output: bool,
    #[serde(default)]
    stream_options: StreamOptions,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, an array of token ids, or an array of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

pub async fn create(State(service): Shared, body: Body) -> Result<Response> {
    let Fields { prompt, suffix, logprobs, echo, include_stop_str_in_output, stream_options } =
        body.read()?;
    let prompts = match prompt {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    let prompts = if suffix.is_empty() { prompts } else { before_suffix(prompts, &suffix)? };
    demand(!echo || suffix.is_empty(), "echo cannot be combined with a suffix")?;
    let echoed = echo.then(|| prompts.clone());
    let job = fields::job(&service, &body, Input::Prompts(prompts), Convention::OpenAi)?;
    let logprobs = logprobs.max(job.logprobs);
    let wire = Texts {
        echoed,
        has_logprobs: logprobs.is_some(),
        shows_stop: include_stop_str_in_output,
        options: stream_options,
        offsets: Vec::new(),
    };
    let max_tokens = job.max_tokens.or(service.settings.max_tokens).or(Some(MAX_TOKENS));
    respond(&service, Job { logprobs, score_prompt: echo, max_tokens, ..job }, wire).await
}

fn before_suffix(prompts: Vec<Prompt>, suffix: &str) -> Result<Vec<Prompt>> {
    // Each prompt gets a copy of the suffix.
    demand(prompts.len() <= MAX_SEQUENCES, format!("there may be at most {MAX_SEQUENCES} prompts"))?;
    let infill = |prompt| match prompt {
        Prompt::Text(prefix) => Ok(Prompt::Infill(Infill::new(prefix, suffix))),
        _ => Err(ApiError::invalid("a suffix needs a prompt of text, not of token ids")),
    };
    prompts.into_iter().map(infill).collect()
}

struct Texts {
    echoed: Option<Vec<Prompt>>,
    has_logprobs: bool,
    /// Whether the text ends with the stop string that ended it.
    shows_stop: bool,
    options: StreamOptions,
    /// For each choice that has begun, the characters in its tokens so far.
    offsets: Vec<Option<usize>>,
}

impl Texts {
    fn choice(&mut self, answer: &Answer, index: usize, choice: &Choice) -> Json {
        self.offsets.resize(answer.choices.len(), None);
        let tokenizer = &answer.head.tokenizer;
        let prompt = answer.prompt_of(index);
        let (echo, echoed_tokens) =
            match self.echoed.as_ref().filter(|_| self.offsets[index].is_none()).map(|all| &all[prompt]) {
                Some(Prompt::Text(text)) => (text.clone(), &answer.prompts[prompt][..]),
                Some(_) => (tokenizer.decode(&answer.prompts[prompt]), &answer.prompts[prompt][..]),
                None => (String::new(), &[][..]),
            };
        // Nothing comes before a prompt's first token to predict it from.
        let prompt_logprobs = [None].into_iter().chain(choice.prompt_logprobs.iter().map(Some));
        let rows = echoed_tokens
            .iter()
            .zip(prompt_logprobs)
            .chain(choice.tokens.iter().zip(choice.logprobs.iter().map(Some)));
        let offset = self.offsets[index].get_or_insert(0);
        let logprobs = self.has_logprobs.then(|| columns(answer, rows, offset));
        let stop = answer.stop_of(index).filter(|_| self.shows_stop).unwrap_or_default();
        json!({ "index": index, "text": echo + &choice.text() + stop, "logprobs": logprobs, "finish_reason": openai::finish_reason(choice) })
    }
}

fn columns<'a>(
    answer: &Answer,
    rows: impl Iterator<Item = (&'a u32, Option<&'a Logprobs>)>,
    offset: &mut usize,
) -> Json {
    let tokenizer = &answer.head.tokenizer;
    let name = |token| String::from_utf8_lossy(tokenizer.spelling(token)).into_owned();
    let mut tokens = Vec::new();
    let mut chosen = Vec::new();
    let mut tops = Vec::new();
    let mut offsets = Vec::new();
    for (&token, logprobs) in rows {
        tokens.push(name(token));
        offsets.push(*offset);
        *offset += tokenizer.piece(token).iter().filter(|&&byte| !is_continuation(byte)).count();
        chosen.push(logprobs.map(|logprobs| logprobs.chosen));
        tops.push(logprobs.map(|logprobs| {
            let mut top = Map::new();
            // Of tokens that read the same, the likeliest stays.
            for &(token, logprob) in logprobs.top.iter().chain([&(token, logprobs.chosen)]) {
                top.entry(name(token)).or_insert(logprob.into());
            }
            top
        }));
    }
    json!({ "tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets })
}

fn is_continuation(byte: u8) -> bool {
    byte >> 6 == 0b10
}

impl Wire for Texts {
    fn whole(&mut self, answer: &Answer) -> impl Serialize {
        let choices =
            answer.choices.iter().enumerate().map(|(index, choice)| self.choice(answer, index, choice));
        ENVELOPE.with_usage(answer, choices.collect())
    }

    fn delta(&mut self, answer: &Answer, index: usize, added: &Choice, out: &mut Frames) {
        out.data(ENVELOPE.around(answer, vec![self.choice(answer, index, added)]));
    }

    fn end(&mut self, answer: &Answer, out: &mut Frames) {
        ENVELOPE.end_stream(answer, &self.options, out);
    }
}
