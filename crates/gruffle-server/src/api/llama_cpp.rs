//! llama.cpp's own routes.

use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use gruffle::{ChatFormat, EncodeOptions, Error, Finish};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::body::Body;
use super::sampling::Convention;
use super::{chat_completions, fields, openai};
use crate::answer::{Answer, Choice};
use crate::error::{ApiError, Result, demand};
use crate::job::{Input, Job, Prompt};
use crate::respond::{Frames, Wire, respond};
use crate::service::{Service, Shared};

pub async fn health() -> axum::Json<Json> {
    axum::Json(json!({ "status": "ok" }))
}

pub async fn props(State(service): Shared) -> axum::Json<Json> {
    let tokenizer = &service.tokenizer;
    let sampling = &service.settings.sampling.usual;
    let spell = |token: Option<u32>| token.map(|token| String::from_utf8_lossy(tokenizer.spelling(token)));
    // A number goes through its shortest spelling, or 0.8 would show as 0.800000011920929.
    let number = |value: f32| value.to_string().parse::<f64>().ok();
    let params = json!({
        "n_predict": service.settings.max_tokens.map_or(json!(-1), Json::from),
        "temperature": number(sampling.temperature),
        "top_k": sampling.top_k,
        "top_p": number(sampling.top_p),
        "min_p": number(sampling.min_p),
        "repeat_penalty": number(sampling.repeat_penalty),
        "repeat_last_n": i32::try_from(sampling.penalty_window).unwrap_or(-1),
        "frequency_penalty": number(sampling.frequency_penalty),
        "presence_penalty": number(sampling.presence_penalty),
    });
    axum::Json(json!({
        "default_generation_settings": { "n_ctx": service.context, "params": params },
        "total_slots": service.max_running,
        "model_alias": service.settings.model,
        "modalities": { "vision": false, "audio": false },
        "bos_token": spell(tokenizer.bos()),
        "eos_token": spell(tokenizer.eos()),
        "tool_format": service.chat_format().ok().map(ChatFormat::tool_call_format),
        "build_info": concat!("gruffle ", env!("CARGO_PKG_VERSION")),
    }))
}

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
    logprobs: Option<usize>,
    #[serde(default)]
    response_fields: Vec<String>,
}

pub async fn complete(State(service): Shared, body: Body) -> Result<Response> {
    let Complete { prompt, logprobs, mut response_fields } = body.read()?;
    response_fields.sort();
    response_fields.dedup();
    let prompts = match prompt {
        // An array that holds a token id is one prompt, and any other is a list of prompts.
        Json::Array(items) if !items.is_empty() && !items.iter().any(Json::is_number) => items,
        single => vec![single],
    };
    let prompts = prompts.into_iter().map(read_prompt).collect::<Result<_>>()?;
    let job = fields::job(&service, &body, Input::Prompts(prompts), Convention::LlamaCpp)?;
    if !job.stops.is_empty() {
        body.refuse_if_set(&["include_stop_str_in_output"])?;
    }
    let logprobs = job.logprobs.or(logprobs.filter(|&count| count > 0));
    respond(&service, Job { logprobs, ..job }, Pieces { response_fields }).await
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
    let prompt_time = answer.until_first_token.unwrap_or_default();
    let answer_time = answer.started.elapsed() - prompt_time;
    let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64();
    let timings = json!({
        "cache_n": cached,
        "prompt_n": prompt - cached,
        "prompt_ms": 1e3 * prompt_time.as_secs_f64(),
        "prompt_per_second": rate(prompt - cached, prompt_time),
        "predicted_n": generated,
        "predicted_ms": 1e3 * answer_time.as_secs_f64(),
        // The first token comes out of the prompt's last step.
        "predicted_per_second": rate(generated.saturating_sub(1), answer_time),
    });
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
