//! Anthropic's `/v1/messages`.

use axum::extract::State;
use axum::response::Response;
use gruffle::{Chat, FinishReason, Message, Part, Tool, ToolCall, ToolChoice};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value as Json, json};

use super::blocks::{Blocks, Step};
use super::body::Body;
use super::chat::{Function, GivenRole};
use super::fields::{self, Text};
use super::sampling::Convention;
use super::unsupported;
use crate::answer::{Answer, Choice, Usage};
use crate::error::{ApiError, Result, demand};
use crate::job::{Input, Job};
use crate::respond::{Frames, Wire, respond};
use crate::service::{Service, Shared};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    system: Option<Text>,
    tools: Vec<GivenTool>,
    tool_choice: Option<GivenChoice>,
}

/// A call's input is JSON within the body, and must not lose digits on its way to the prompt.
#[derive(Deserialize)]
struct RawFields {
    messages: Option<Vec<GivenMessage>>,
}

#[derive(Deserialize)]
struct GivenMessage {
    role: GivenRole,
    content: Box<RawValue>,
}

#[derive(Deserialize)]
struct ToolInput {
    input: Box<RawValue>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text { text: String },
    Thinking { thinking: String },
    RedactedThinking,
    ToolUse { id: String, name: String },
    ToolResult { tool_use_id: String, content: Option<Text>, is_error: Option<bool> },
}

#[derive(Deserialize)]
struct GivenChoice {
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
struct GivenTool {
    #[serde(flatten)]
    function: Function,
    input_examples: Option<Vec<Json>>,
}

impl GivenTool {
    /// Templates have no place for examples, so they go into the description.
    fn with_examples(self) -> Tool {
        let mut tool = Tool::from(self.function);
        for example in self.input_examples.into_iter().flatten() {
            fields::append(&mut tool.description, &format!("Example input: {example}"));
        }
        tool
    }
}

pub async fn create(State(service): Shared, body: Body) -> Result<Response> {
    respond(&service, read(&service, &body)?, Events(Blocks::default())).await
}

pub async fn count_tokens(State(service): Shared, body: Body) -> Result<axum::Json<Json>> {
    let count = move |service: &Service| {
        let Input::Chat(chat) = read(service, &body)?.input else { unreachable!("messages are a chat") };
        Ok(service.chat_format()?.encode(&chat)?.len())
    };
    Ok(axum::Json(json!({ "input_tokens": service.compute(count).await? })))
}

fn read(service: &Service, body: &Body) -> Result<Job> {
    body.refuse(&["compaction", "thread", "resumption"].map(|name| (name, Json::Null)))?;
    body.refuse_if_set(&["mcp_servers", "container", "output_config.task_budget"])?;
    unsupported::refuse_choices(body)?;
    let given: Fields = body.read()?;
    let given_messages = body.read_raw::<RawFields>()?.messages.unwrap_or_default();
    demand(!given_messages.is_empty(), "messages must hold at least one message")?;
    let tools: Vec<_> = given.tools.into_iter().map(GivenTool::with_examples).collect();
    if let Some(Tool { name, .. }) = tools.iter().find(|tool| tool.parameters.is_null()) {
        return Err(ApiError::invalid(format!(
            "the tool {name:?} has no input_schema, and server tools are not supported"
        )));
    }
    let mut chat = Chat::new(Vec::from_iter(given.system.map(|text| Message::system(text.0)))).tools(tools);
    for (index, message) in given_messages.into_iter().enumerate() {
        let invalid = |error| ApiError::invalid(format!("messages[{index}].content: {error}"));
        add_message(&mut chat.messages, message).map_err(invalid)?;
    }
    if let Some(GivenChoice { r#type, name, disable_parallel_tool_use }) = given.tool_choice {
        chat.parallel_tool_calls = disable_parallel_tool_use != Some(true);
        chat.tool_choice = match (r#type.as_str(), name) {
            ("auto", _) => ToolChoice::Auto,
            ("none", _) => ToolChoice::None,
            ("any", _) => ToolChoice::Required,
            ("tool", Some(name)) => ToolChoice::Named(name),
            _ => {
                return Err(ApiError::invalid("tool_choice must be auto, none, any or a tool with its name"));
            }
        };
    }
    fields::job(service, body, Input::Chat(chat.into()), Convention::OpenAi)
}

/// Each result of a tool becomes a message of its own, before the rest of the user's.
fn add_message(
    messages: &mut Vec<Message>,
    GivenMessage { role, content }: GivenMessage,
) -> serde_json::Result<()> {
    if content.get().starts_with('"') {
        messages.push(Message::new(role.into(), serde_json::from_str::<String>(content.get())?));
        return Ok(());
    }
    let mut message = Message::new(role.into(), "");
    let mut texts = Vec::new();
    let mut has_results = false;
    for block in serde_json::from_str::<Vec<&RawValue>>(content.get())? {
        match serde_json::from_str(block.get())? {
            Block::Text { text } => texts.push(text),
            Block::Thinking { thinking } => fields::append(&mut message.reasoning, &thinking),
            Block::RedactedThinking => {}
            Block::ToolUse { id, name } => {
                let ToolInput { input } = serde_json::from_str(block.get())?;
                message.tool_calls.push(ToolCall::new(id, name, input.get()));
            }
            Block::ToolResult { tool_use_id, content, is_error } => {
                let label = if is_error == Some(true) { "Error: " } else { "" };
                messages
                    .push(Message::tool(tool_use_id, format!("{label}{}", content.unwrap_or_default().0)));
                has_results = true;
            }
        }
    }
    if !texts.is_empty() || !message.tool_calls.is_empty() || !has_results {
        message.content = texts.join("\n");
        messages.push(message);
    }
    Ok(())
}

struct Events(Blocks);

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum AnswerBlock<'a> {
    Thinking { thinking: &'a str, signature: &'a str },
    Text { text: &'a str },
    ToolUse { id: &'a str, name: &'a str, input: &'a RawValue },
}

#[derive(Serialize)]
struct AnswerMessage<'a> {
    #[serde(flatten)]
    head: Json,
    content: Vec<AnswerBlock<'a>>,
}

/// A stream's block opens without its content. Outside a stream each call is whole.
fn block(part: &Part, with_content: bool) -> AnswerBlock<'_> {
    let text = if with_content { part.text() } else { "" };
    match part {
        Part::Reasoning(_) => AnswerBlock::Thinking { thinking: text, signature: "" },
        Part::Text(_) => AnswerBlock::Text { text },
        Part::ToolCall(ToolCall { id, name, .. }) => {
            let input = serde_json::from_str(if with_content { text } else { "{}" });
            AnswerBlock::ToolUse { id, name, input: input.expect("a whole call's arguments are JSON") }
        }
    }
}

fn stop_reason(choice: &Choice) -> Option<&'static str> {
    choice.finish.map(|finish| match finish.reason {
        FinishReason::MaxTokens => "max_tokens",
        FinishReason::ContextFull => "model_context_window_exceeded",
        _ if choice.awaits_results() => "tool_use",
        FinishReason::Stop => "stop_sequence",
        _ => "end_turn",
    })
}

/// Anthropic's count of input tokens leaves the cached tokens out.
fn usage(answer: &Answer) -> Json {
    let Usage { prompt, cached, generated, .. } = answer.usage();
    json!({ "input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": generated })
}

impl Wire for Events {
    fn whole(&mut self, answer: &Answer) -> impl Serialize {
        let choice = &answer.choices[0];
        let head = json!({
            "id": format!("msg_{}", answer.head.id),
            "type": "message",
            "role": "assistant",
            "model": answer.head.model,
            "stop_reason": stop_reason(choice),
            "stop_sequence": answer.stop_of(0),
            "usage": usage(answer),
        });
        AnswerMessage { head, content: choice.parts.iter().map(|part| block(part, true)).collect() }
    }

    fn start(&mut self, answer: &Answer, out: &mut Frames) {
        out.event(json!({ "type": "message_start", "message": self.whole(answer) }));
    }

    fn delta(&mut self, _: &Answer, _: usize, added: &Choice, out: &mut Frames) {
        for (step, index, part) in self.0.feed(added) {
            out.event(match step {
                Step::Open => json!({ "type": "content_block_start", "index": index, "content_block": block(&part, false) }),
                Step::Grow => {
                    let delta = match part {
                        Part::Reasoning(text) => json!({ "type": "thinking_delta", "thinking": text }),
                        Part::Text(text) => json!({ "type": "text_delta", "text": text }),
                        Part::ToolCall(call) => json!({ "type": "input_json_delta", "partial_json": call.arguments }),
                    };
                    json!({ "type": "content_block_delta", "index": index, "delta": delta })
                }
                Step::Close => json!({ "type": "content_block_stop", "index": index }),
            });
        }
    }

    fn end(&mut self, answer: &Answer, out: &mut Frames) {
        let delta =
            json!({ "stop_reason": stop_reason(&answer.choices[0]), "stop_sequence": answer.stop_of(0) });
        out.event(json!({ "type": "message_delta", "delta": delta, "usage": usage(answer) }));
        out.event(json!({ "type": "message_stop" }));
    }
}
