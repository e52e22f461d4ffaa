//! llama.cpp's own routes for tokens, templates and completions.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use gruffle::{EncodeOptions, Error, Finish, Infill};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::body::Body;
use super::sampling::Convention;
use super::{chat_completions, fields, openai};
use crate::answer::{Answer, Choice, Timings};
use crate::error::{ApiError, Result, demand};
use crate::job::{Input, Job, Prompt};
use crate::respond::{Frames, Wire, respond};
use crate::service::{Service, Shared};

#[derive(Deserialize)]
struct Tokenize {
    content: String,
    #[serde(default)]
    add_special: bool,
    parse_special: Option<bool>,
    #[serde(default)]
    with_pieces: bool,
}

pub async fn tokenize(State(service): Shared, body: Body) -> Result<axum::Json<Json>> {
    let Tokenize { content, add_special, parse_special, with_pieces } = body.read()?;
    let options =
        EncodeOptions::default().add_special(add_special).parse_special(parse_special != Some(false));
    let encode = move |Service { tokenizer, .. }: &Service| {
        let entry = |id| match (with_pieces, tokenizer.spelling(id)) {
            (false, _) => json!(id),
            (true, bytes) => {
                json!({ "id": id, "piece": str::from_utf8(bytes).map_or(json!(bytes), Json::from) })
            }
        };
        Ok(Json::from_iter(
            tokenizer.encode_with(content, options).map_err(Error::from)?.into_iter().map(entry),
        ))
    };
    Ok(axum::Json(json!({ "tokens": service.compute(encode).await? })))
}

#[derive(Deserialize)]
struct Detokenize {
    tokens: Vec<u32>,
}

pub async fn detokenize(State(service): Shared, body: Body) -> Result<axum::Json<Json>> {
    let Detokenize { tokens } = body.read()?;
    let size = service.tokenizer.vocabulary_size();
    demand(
        tokens.iter().all(|&id| (id as usize) < size),
        format!("a token is beyond the vocabulary of {size}"),
    )?;
    let spell = move |service: &Service| {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&id| service.tokenizer.spelling(id)).copied().collect();
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    Ok(axum::Json(json!({ "content": service.compute(spell).await? })))
}

pub async fn apply_template(State(service): Shared, body: Body) -> Result<axum::Json<Json>> {
    let render = move |service: &Service| {
        let Input::Chat(chat) = chat_completions::read(service, &body)?.input else {
            unreachable!("messages are a chat")
        };
        Ok(service.chat_format()?.render(&chat)?)
    };
    Ok(axum::Json(json!({ "prompt": service.compute(render).await? })))
}

#[derive(Deserialize)]
struct Complete {
    prompt: Json,
}

pub async fn complete(State(service): Shared, body: Body) -> Result<Response> {
    let Complete { prompt } = body.read()?;
    let prompts = match prompt {
        // An array that holds a token id is one prompt, and any other is a list of prompts.
        Json::Array(items) if !items.is_empty() && !items.iter().any(Json::is_number) => items,
        single => vec![single],
    };
    let prompts = prompts.into_iter().map(read_prompt).collect::<Result<_>>()?;
    continue_prompts(&service, body, prompts).await
}

#[derive(Deserialize)]
struct Gap {
    input_prefix: String,
    input_suffix: String,
    #[serde(default)]
    input_extra: Vec<ExtraFile>,
    #[serde(default)]
    prompt: String,
}

#[derive(Deserialize)]
struct ExtraFile {
    filename: Option<String>,
    text: String,
}

pub async fn infill(State(service): Shared, body: Body) -> Result<Response> {
    let Gap { input_prefix, input_suffix, input_extra, prompt } = body.read()?;
    let mut infill = Infill::new(input_prefix, input_suffix);
    infill.start = prompt;
    infill.files =
        input_extra.into_iter().map(|file| (file.filename.unwrap_or_default(), file.text)).collect();
    continue_prompts(&service, body, vec![Prompt::Infill(infill)]).await
}

#[derive(Deserialize)]
struct Reporting {
    logprobs: Option<usize>,
    #[serde(default)]
    response_fields: Vec<String>,
}

async fn continue_prompts(service: &Arc<Service>, body: Body, prompts: Vec<Prompt>) -> Result<Response> {
    let Reporting { logprobs, mut response_fields } = body.read()?;
    response_fields.sort();
    response_fields.dedup();
    let job = fields::job(service, &body, Input::Prompts(prompts), Convention::LlamaCpp)?;
    if !job.stops.is_empty() {
        body.refuse_if_set(&["include_stop_str_in_output"])?;
    }
    let logprobs = job.logprobs.or(logprobs.filter(|&count| count > 0));
    respond(service, Job { logprobs, ..job }, Pieces { response_fields }).await
}

fn read_prompt(given: Json) -> Result<Prompt> {
    let media = given["multimodal_data"].as_array();
    demand(media.is_none_or(Vec::is_empty), "prompt.multimodal_data is not supported")?;
    let prompt = match given {
        Json::String(text) => Some(Prompt::Text(text)),
        Json::Object(_) => given["prompt_string"].as_str().map(|text| Prompt::Text(text.into())),
        parts => serde_json::from_value(parts).ok().map(Prompt::Mixed),
    };
    prompt.ok_or_else(|| ApiError::invalid("prompt: expected a string, or an array of strings and token ids"))
}

struct Pieces {
    /// The paths of the fields that the last piece is cut down to, unless there are none.
    response_fields: Vec<String>,
}

impl Pieces {
    fn last(&self, answer: &Answer, index: usize, choice: &Choice) -> Json {
        let whole = summary(answer, index, choice);
        let field = |path: &String| Some((path.clone(), whole.pointer(&format!("/{path}"))?.clone()));
        if self.response_fields.is_empty() {
            whole
        } else {
            self.response_fields.iter().filter_map(field).collect()
        }
    }
}

fn piece(answer: &Answer, index: usize, choice: &Choice) -> Json {
    let mut piece =
        json!({ "index": index, "content": choice.text(), "tokens": choice.tokens, "stop": false });
    if !choice.logprobs.is_empty() {
        piece["completion_probabilities"] = openai::token_logprobs(answer, choice);
    }
    piece
}

/// The last piece of a finished choice, with the counts and the times.
fn summary(answer: &Answer, index: usize, choice: &Choice) -> Json {
    let mut summary = piece(answer, index, choice);
    let Finish { prompt_tokens: prompt, reused_tokens: cached, generated_tokens: generated, .. } =
        answer.choices[index].finish.expect("the choice has ended");
    let stop = answer.stop_of(index);
    let stop_type =
        if answer.choices[index].was_cut_off() { "limit" } else { stop.map_or("eos", |_| "word") };
    let timings =
        openai::timings(Timings { cached, computed: prompt - cached, generated, ..answer.timings() });
    for (name, value) in [
        ("stop", json!(true)),
        ("stop_type", json!(stop_type)),
        ("stopping_word", json!(stop.unwrap_or_default())),
        ("model", json!(answer.head.model)),
        ("tokens_evaluated", json!(prompt)),
        ("tokens_cached", json!(cached)),
        ("tokens_predicted", json!(generated)),
        ("truncated", json!(false)),
        ("timings", timings),
    ] {
        summary[name] = value;
    }
    summary
}

impl Wire for Pieces {
    fn whole(&mut self, answer: &Answer) -> impl Serialize {
        let choices = answer.choices.iter().enumerate();
        let mut results: Vec<_> = choices.map(|(index, choice)| self.last(answer, index, choice)).collect();
        if results.len() == 1 { results.remove(0) } else { results.into() }
    }

    fn delta(&mut self, answer: &Answer, index: usize, added: &Choice, out: &mut Frames) {
        out.data(piece(answer, index, added));
        if added.finish.is_some() {
            out.data(self.last(answer, index, &Choice::default()));
        }
    }

    fn end(&mut self, _: &Answer, _: &mut Frames) {}
}
