//! llama.cpp's own routes.

use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use gruffle::{EncodeOptions, Error};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::body::Body;
use super::{Shared, chat_completions, fields, openai};
use crate::answer::{Answer, Choice, Usage};
use crate::error::{Result, demand};
use crate::job::{Format, Input, Job, Prompt};
use crate::respond::{Frames, Wire, respond};
use crate::service::Service;

pub async fn health() -> axum::Json<Json> {
    axum::Json(json!({ "status": "ok" }))
}

pub async fn props(State(service): Shared) -> axum::Json<Json> {
    let (tokenizer, sampling) = (&service.tokenizer, &service.settings.sampling);
    let spell = |token: Option<u32>| token.map(|token| String::from_utf8_lossy(tokenizer.spelling(token)));
    // Through its shortest spelling, or 0.8 would show as 0.800000011920929.
    let number = |value: f32| value.to_string().parse::<f64>().ok();
    let params = json!({
        "n_predict": service.settings.max_tokens.map_or(json!(-1), Json::from),
        "temperature": number(sampling.temperature),
        "top_k": sampling.top_k,
        "top_p": number(sampling.top_p),
        "min_p": number(sampling.min_p),
        "repeat_penalty": number(sampling.repeat_penalty),
        "frequency_penalty": number(sampling.frequency_penalty),
        "presence_penalty": number(sampling.presence_penalty),
    });
    axum::Json(json!({
        "default_generation_settings": { "n_ctx": service.context, "params": params },
        "total_slots": service.slots,
        "model_alias": service.settings.model,
        "modalities": { "vision": false, "audio": false },
        "bos_token": spell(tokenizer.bos()),
        "eos_token": spell(tokenizer.eos()),
        "tool_format": service.dialect().ok().map(|dialect| dialect.tool_format()),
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
    let (Detokenize { tokens }, size) = (body.read()?, service.tokenizer.vocabulary_size());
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
        service.dialect()?.render(&chat)
    };
    Ok(axum::Json(json!({ "prompt": service.compute(render).await? })))
}

#[derive(Deserialize)]
struct Complete {
    prompt: Prompt,
    #[serde(default)]
    n_probs: usize,
}

pub async fn complete(State(service): Shared, body: Body) -> Result<Response> {
    body.refuse(&[("n_cmpl", json!(1)), ("post_sampling_probs", json!(false))])?;
    let Complete { prompt, n_probs } = body.read()?;
    let job = fields::job(&service, &body, Input::Prompts(vec![prompt]), Format::Text)?;
    respond(&service, Job { logprobs: (n_probs > 0).then_some(n_probs), ..job }, Pieces).await
}

struct Pieces;

fn piece(answer: &Answer, choice: &Choice) -> Json {
    let mut piece = json!({ "index": 0, "content": choice.text(), "tokens": choice.tokens, "stop": false });
    if !choice.logprobs.is_empty() {
        piece["completion_probabilities"] = openai::token_logprobs(answer, choice);
    }
    piece
}

/// The last piece, with the counts and the times.
fn summary(answer: &Answer, choice: &Choice) -> Json {
    let (Usage { prompt, cached, generated, .. }, mut summary) = (answer.usage(), piece(answer, choice));
    let stop = answer.stop_of(0);
    let stop_type = if answer.choices[0].was_cut_off() { "limit" } else { stop.map_or("eos", |_| "word") };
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
    fn whole(&mut self, answer: &Answer) -> Json {
        summary(answer, &answer.choices[0])
    }

    fn delta(&mut self, answer: &Answer, _: usize, added: &Choice, out: &mut Frames) {
        out.data(piece(answer, added));
    }

    fn end(&mut self, answer: &Answer, out: &mut Frames) {
        out.data(summary(answer, &Choice::default()));
    }
}
