//! OpenAI's `/v1/responses`, without state: a client sends all earlier items with each request.

use axum::extract::State;
use axum::response::Response;
use gruffle::{Chat, Message, Part, Role, ToolCall};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::blocks::{Blocks, Step};
use super::body::Body;
use super::chat::{Function, GivenRole};
use super::fields::{self, Text};
use super::sampling::Convention;
use super::{openai, unsupported};
use crate::answer::{Answer, Choice, Usage};
use crate::error::{ApiError, Result, demand};
use crate::job::Input;
use crate::respond::{Frames, Wire, respond};
use crate::service::Shared;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    input: Json,
    instructions: Option<String>,
    tools: Vec<GivenTool>,
    parallel_tool_calls: Option<bool>,
    include: Vec<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum GivenTool {
    Function(Function),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message { role: GivenRole, content: Text },
    Reasoning { content: Option<Text>, summary: Option<Text> },
    FunctionCall { call_id: String, name: String, arguments: String },
    FunctionCallOutput { call_id: String, output: Text },
}

pub async fn create(State(service): Shared, body: Body) -> Result<Response> {
    body.refuse(&["previous_response_id", "conversation", "prompt"].map(|name| (name, Json::Null)))?;
    body.refuse_if_set(&["background"])?;
    unsupported::refuse_choices(&body)?;
    let given: Fields = body.read()?;
    let logprobs = "message.output_text.logprobs";
    demand(given.include.iter().all(|it| it != logprobs), format!("including {logprobs} is not supported"))?;
    let chat = Chat::new(messages(given.instructions, given.input)?)
        .tools(given.tools.into_iter().map(|GivenTool::Function(function)| function.into()))
        .tool_choice(openai::tool_choice(body.get("tool_choice"))?)
        .parallel_tool_calls(given.parallel_tool_calls != Some(false));
    let job = fields::job(&service, &body, Input::Chat(chat.into()), Convention::OpenAi)?;
    let mut settings =
        json!({ "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "store": false });
    let repeated = "tools tool_choice parallel_tool_calls instructions max_output_tokens metadata reasoning temperature text top_p";
    for (name, value) in repeated.split(' ').filter_map(|name| Some((name, body.get(name)?))) {
        settings[name] = value.clone();
    }
    respond(&service, job, Events { settings, blocks: Blocks::default(), sent: 0 }).await
}

fn messages(instructions: Option<String>, input: Json) -> Result<Vec<Message>> {
    let items = match input {
        Json::String(text) => vec![json!({ "role": "user", "content": text })],
        Json::Array(items) => items,
        _ => return Err(ApiError::invalid("input must be a string or an array of items")),
    };
    let mut messages = Vec::from_iter(instructions.map(Message::system));
    for (index, mut item) in items.into_iter().enumerate() {
        item.as_object_mut().map(|fields| fields.entry("type").or_insert("message".into()));
        match Item::deserialize(item)
            .map_err(|error| ApiError::invalid(format!("input[{index}]: {error}")))?
        {
            Item::Message { role: role @ (GivenRole::System | GivenRole::Assistant), content } => {
                fields::append(&mut turn_of(&mut messages, role.into()).content, &content.0);
            }
            Item::Message { role, content } => messages.push(Message::new(role.into(), content.0)),
            Item::Reasoning { content, summary } => {
                let turn = turn_of(&mut messages, Role::Assistant);
                if let Some(text) = content.into_iter().chain(summary).find(|text| !text.0.is_empty()) {
                    fields::append(&mut turn.reasoning, &text.0);
                }
            }
            Item::FunctionCall { call_id, name, arguments } => {
                turn_of(&mut messages, Role::Assistant)
                    .tool_calls
                    .push(ToolCall::new(call_id, name, arguments));
            }
            Item::FunctionCallOutput { call_id, output } => messages.push(Message::tool(call_id, output.0)),
        }
    }
    Ok(messages)
}

/// Items of one role that follow one another are one message to a template.
fn turn_of(messages: &mut Vec<Message>, role: Role) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != role) {
        messages.push(Message::new(role, ""));
    }
    messages.last_mut().expect("there is one now")
}

struct Events {
    /// The request's fields that a response repeats.
    settings: Json,
    blocks: Blocks,
    sent: usize,
}

impl Events {
    fn response(&self, answer: &Answer, status: &str) -> Json {
        let head = &answer.head;
        let Usage { prompt, cached, generated, reasoning } = answer.usage();
        let usage = json!({
            "input_tokens": prompt,
            "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": 0 },
            "output_tokens": generated,
            "output_tokens_details": { "reasoning_tokens": reasoning },
            "total_tokens": prompt + generated,
        });
        let output =
            answer.choices[0].parts.iter().enumerate().map(|(index, part)| item(answer, index, part, true));
        let own = json!({
            "id": format!("resp_{}", head.id),
            "object": "response",
            "created_at": head.created,
            "model": head.model,
            "status": status,
            "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({ "reason": "max_output_tokens" })),
            "output": Json::from_iter(output),
            "usage": answer.is_complete().then_some(usage),
        });
        merged(own, &self.settings)
    }

    fn send(&mut self, kind: &str, fields: Json, out: &mut Frames) {
        out.event(merged(
            json!({ "type": format!("response.{kind}"), "sequence_number": self.sent }),
            &fields,
        ));
        self.sent += 1;
    }
}

fn merged(mut object: Json, more: &Json) -> Json {
    more.as_object().into_iter().flatten().for_each(|(name, value)| object[name] = value.clone());
    object
}

fn status(answer: &Answer) -> &'static str {
    if answer.choices[0].was_cut_off() { "incomplete" } else { "completed" }
}

/// The start of an item's id, and the name of its events.
fn outline(part: &Part) -> (&'static str, &'static str) {
    match part {
        Part::Reasoning(_) => ("rs", "reasoning_text"),
        Part::Text(_) => ("msg", "output_text"),
        Part::ToolCall(_) => ("fc", "function_call_arguments"),
    }
}

fn item_id(answer: &Answer, index: usize, part: &Part) -> String {
    format!("{}_{}{index}", outline(part).0, answer.head.id)
}

fn content(kind: &str, text: &str) -> Json {
    merged(
        json!({ "type": kind, "text": text }),
        &json!((kind == "output_text").then(|| json!({ "annotations": [] }))),
    )
}

fn item(answer: &Answer, index: usize, part: &Part, is_done: bool) -> Json {
    let (_, kind) = outline(part);
    let text = part.text();
    let (content, arguments) = if is_done { (vec![content(kind, text)], text) } else { (Vec::new(), "") };
    let fields = match part {
        Part::Reasoning(_) => json!({ "type": "reasoning", "summary": [], "content": content }),
        Part::Text(_) => json!({ "type": "message", "role": "assistant", "content": content }),
        Part::ToolCall(ToolCall { id, name, .. }) => {
            json!({ "type": "function_call", "call_id": id, "name": name, "arguments": arguments })
        }
    };
    let is_last = index + 1 == answer.choices[0].parts.len();
    let status = match part {
        _ if !is_done => "in_progress",
        Part::ToolCall(call) if !call.is_complete => "incomplete",
        Part::Text(_) | Part::Reasoning(_) if is_last => status(answer),
        _ => "completed",
    };
    merged(json!({ "id": item_id(answer, index, part), "status": status }), &fields)
}

impl Wire for Events {
    fn whole(&mut self, answer: &Answer) -> impl Serialize {
        self.response(answer, status(answer))
    }

    fn start(&mut self, answer: &Answer, out: &mut Frames) {
        for kind in ["created", "in_progress"] {
            self.send(kind, json!({ "response": self.response(answer, "in_progress") }), out);
        }
    }

    fn delta(&mut self, answer: &Answer, _: usize, added: &Choice, out: &mut Frames) {
        for (step, index, part) in self.blocks.feed(added) {
            let (_, kind) = outline(&part);
            let text = part.text();
            let place = json!({ "item_id": item_id(answer, index, &part), "output_index": index, "content_index": 0 });
            let mut send = |kind: &str, fields: Json| self.send(kind, merged(fields, &place), out);
            match step {
                Step::Open => {
                    send("output_item.added", json!({ "item": item(answer, index, &part, false) }));
                    if !matches!(part, Part::ToolCall(_)) {
                        send("content_part.added", json!({ "part": content(kind, "") }));
                    }
                }
                Step::Grow => send(&format!("{kind}.delta"), json!({ "delta": text, "logprobs": [] })),
                Step::Close => {
                    if let Part::ToolCall(call) = &part {
                        send(&format!("{kind}.done"), json!({ "name": call.name, "arguments": text }));
                    } else {
                        send(&format!("{kind}.done"), json!({ "text": text, "logprobs": [] }));
                        send("content_part.done", json!({ "part": content(kind, text) }));
                    }
                    send("output_item.done", json!({ "item": item(answer, index, &part, true) }));
                }
            }
        }
    }

    fn end(&mut self, answer: &Answer, out: &mut Frames) {
        self.send(status(answer), json!({ "response": self.response(answer, status(answer)) }), out);
    }

    fn fail(&mut self, answer: &Answer, error: &ApiError, out: &mut Frames) {
        let error = json!({ "error": { "code": "server_error", "message": error.message } });
        self.send("failed", json!({ "response": merged(self.response(answer, "failed"), &error) }), out);
    }
}
