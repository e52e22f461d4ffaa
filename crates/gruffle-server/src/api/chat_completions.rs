//! OpenAI's `/v1/chat/completions`.

use axum::extract::State;
use axum::response::Response;
use gruffle::{Chat, Role, ToolCall};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::body::Body;
use super::chat::{Function, GivenRole};
use super::content::Content;
use super::fields;
use super::history::{self, History};
use super::openai::{self, Envelope, StreamOptions};
use super::sampling::Convention;
use crate::answer::{Answer, Choice};
use crate::error::{ApiError, Result, demand};
use crate::job::{Input, Job};
use crate::respond::{Frames, Wire, respond};
use crate::service::{Service, Shared};

const WHOLE: Envelope = Envelope { id_prefix: "chatcmpl", object: "chat.completion" };
const CHUNK: Envelope = Envelope { object: "chat.completion.chunk", ..WHOLE };

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    messages: Vec<GivenMessage>,
    tools: Vec<GivenTool>,
    parallel_tool_calls: Option<bool>,
    logprobs: bool,
    top_logprobs: usize,
}

#[derive(Deserialize)]
struct GivenMessage {
    role: GivenRole,
    name: Option<String>,
    content: Option<Json>,
    refusal: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<GivenCall>>,
    tool_call_id: Option<String>,
    function_call: Option<IgnoredAny>,
    audio: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct GivenCall {
    id: String,
    function: GivenFunction,
}

#[derive(Deserialize)]
struct GivenFunction {
    name: String,
    #[serde(default)]
    arguments: Json,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum GivenTool {
    Function { function: Function },
}

pub async fn create(State(service): Shared, body: Body) -> Result<Response> {
    let job = read(&service, &body)?;
    let wire = Chunks {
        has_logprobs: job.logprobs.is_some(),
        hides_reasoning: super::reasoning::is_hidden(&body),
        options: body.read::<Streaming>()?.stream_options,
    };
    respond(&service, job, wire).await
}

pub fn read(service: &Service, body: &Body) -> Result<Job> {
    body.refuse(&[("functions", json!([])), ("modalities", json!(["text"]))])?;
    body.refuse_unless("function_call", |choice| choice == "auto" || choice == "none")?;
    body.refuse(&["audio", "web_search_options"].map(|name| (name, Json::Null)))?;
    let given: Fields = body.read()?;
    demand(given.logprobs || given.top_logprobs == 0, "top_logprobs needs logprobs to be true")?;
    let mut history = History::default();
    for (index, message) in given.messages.into_iter().enumerate() {
        add_message(&mut history, index, message)?;
    }
    let chat = Chat::new(history.finish()?)
        .tools(given.tools.into_iter().map(|GivenTool::Function { function }| function.into()))
        .tool_choice(openai::tool_choice(body.get("tool_choice"))?)
        .parallel_tool_calls(given.parallel_tool_calls != Some(false));
    let job = fields::job(service, body, Input::Chat(chat.into()), Convention::OpenAi)?;
    Ok(Job { logprobs: given.logprobs.then_some(given.top_logprobs).max(job.logprobs), ..job })
}

fn add_message(history: &mut History, index: usize, given: GivenMessage) -> Result<()> {
    demand(given.function_call.is_none(), format!("messages[{index}].function_call is not supported"))?;
    demand(given.audio.is_none(), format!("messages[{index}].audio is not supported"))?;
    let role = Role::from(given.role);
    demand(
        given.content.is_some() || matches!(role, Role::Assistant | Role::Tool),
        format!("messages[{index}] has no content"),
    )?;
    demand(
        given.tool_call_id.is_some() || role != Role::Tool,
        format!("messages[{index}] has no tool_call_id"),
    )?;
    let content = match given.content {
        None => Content::default(),
        Some(result) if role == Role::Tool => Content::of_result(result),
        Some(content) => Content::try_from(content)
            .map_err(|fault| ApiError::invalid(format!("messages[{index}].content: {fault}")))?,
    };
    let message = history.add(role, content);
    history::append(&mut message.content, &given.refusal.unwrap_or_default());
    message.name = given.name;
    let reasoning = given.reasoning_content.filter(|text| !text.is_empty()).or(given.reasoning);
    message.reasoning = reasoning.unwrap_or_default();
    let call = |GivenCall { id, function }| history::call(id, function.name, &function.arguments);
    message.tool_calls = given.tool_calls.into_iter().flatten().map(call).collect();
    message.tool_call_id = given.tool_call_id;
    Ok(())
}

#[derive(Deserialize)]
struct Streaming {
    #[serde(default)]
    stream_options: StreamOptions,
}

struct Chunks {
    has_logprobs: bool,
    hides_reasoning: bool,
    options: StreamOptions,
}

impl Chunks {
    fn logprobs(&self, answer: &Answer, choice: &Choice) -> Option<Json> {
        self.has_logprobs
            .then(|| json!({ "content": openai::token_logprobs(answer, choice), "refusal": null }))
    }

    /// The fields of a message or of a delta that are not empty.
    fn message_json(&self, choice: &Choice, call: impl Fn(&ToolCall) -> Json) -> Json {
        let reasoning = if self.hides_reasoning { String::new() } else { choice.reasoning() };
        let texts = [("content", choice.text()), ("reasoning_content", reasoning)];
        let mut message: Json = texts.into_iter().filter(|(_, text)| !text.is_empty()).collect();
        if choice.calls().next().is_some() {
            message["tool_calls"] = choice.calls().map(call).collect();
        }
        message
    }
}

fn call_json(ToolCall { id, name, arguments, .. }: &ToolCall) -> Json {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

/// Clients join every string of a call's pieces, so only the first has the id and the name.
fn piece_json(choice: &Choice, piece: &ToolCall) -> Json {
    let found = choice.calls().enumerate().find(|(_, call)| call.id == piece.id);
    let (index, call) = found.expect("the choice holds what was added");
    let is_first = call.arguments.len() == piece.arguments.len();
    let mut json =
        if is_first { call_json(piece) } else { json!({ "function": { "arguments": piece.arguments } }) };
    json["index"] = index.into();
    json
}

fn chunk(answer: &Answer, index: usize, delta: Json, logprobs: Option<Json>, reason: Option<&str>) -> Json {
    CHUNK.around(
        answer,
        vec![json!({ "index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason })],
    )
}

impl Wire for Chunks {
    fn whole(&mut self, answer: &Answer) -> impl Serialize {
        let choices = answer.choices.iter().enumerate().map(|(index, choice)| {
            let mut message = self.message_json(choice, call_json);
            message["role"] = "assistant".into();
            message["content"] =
                json!(Some(choice.text()).filter(|text| !text.is_empty() || choice.calls().count() == 0));
            let logprobs = self.logprobs(answer, choice);
            let reason = openai::finish_reason(choice);
            json!({ "index": index, "message": message, "logprobs": logprobs, "finish_reason": reason })
        });
        WHOLE.with_usage(answer, choices.collect())
    }

    fn start(&mut self, answer: &Answer, out: &mut Frames) {
        for index in 0..answer.choices.len() {
            out.data(chunk(answer, index, json!({ "role": "assistant", "content": "" }), None, None));
        }
    }

    fn delta(&mut self, answer: &Answer, index: usize, added: &Choice, out: &mut Frames) {
        let choice = &answer.choices[index];
        if !added.parts.is_empty() || !added.logprobs.is_empty() {
            let delta = self.message_json(added, |piece| piece_json(choice, piece));
            out.data(chunk(answer, index, delta, self.logprobs(answer, added), None));
        }
        if let Some(reason) = openai::finish_reason(choice) {
            out.data(chunk(answer, index, json!({}), None, Some(reason)));
        }
    }

    fn end(&mut self, answer: &Answer, out: &mut Frames) {
        CHUNK.end_stream(answer, &self.options, out);
    }
}
