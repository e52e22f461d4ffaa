//! Anthropic's `/v1/messages`.

use axum::extract::State;
use axum::response::Response;
use gruffle::FinishReason;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::Shared;
use super::blocks::{Blocks, Step};
use super::body::Body;
use super::fields::{self, Text};
use super::sampling::Convention;
use super::unsupported;
use crate::answer::{Answer, Choice, Usage};
use crate::chat::{Call, CallText, Chat, Message, Part, Role, Tool, ToolChoice};
use crate::error::{ApiError, Result, demand};
use crate::job::{Format, Input, Job};
use crate::respond::{Frames, Wire, respond};
use crate::service::Service;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    system: Option<Text>,
    messages: Vec<GivenMessage>,
    tools: Vec<GivenTool>,
    tool_choice: Option<GivenChoice>,
}

#[derive(Deserialize)]
struct GivenMessage {
    role: Role,
    content: Json,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text { text: String },
    Thinking { thinking: String },
    RedactedThinking,
    ToolUse { id: String, name: String, input: Map<String, Json> },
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
    tool: Tool,
    input_examples: Option<Vec<Json>>,
}

impl GivenTool {
    /// Templates have no place for examples, so they go into the description.
    fn with_examples(mut self) -> Tool {
        for example in self.input_examples.into_iter().flatten() {
            fields::append(
                self.tool.description.get_or_insert_default(),
                &format!("Example input: {example}"),
            );
        }
        self.tool
    }
}

pub async fn create(State(service): Shared, body: Body) -> Result<Response> {
    respond(&service, read(&service, &body)?, Events(Blocks::default())).await
}

pub async fn count_tokens(State(service): Shared, body: Body) -> Result<axum::Json<Json>> {
    let count = move |service: &Service| {
        let Input::Chat(chat) = read(service, &body)?.input else { unreachable!("messages are a chat") };
        Ok(service.dialect()?.turn(&chat, &Format::Text)?.prompt.len())
    };
    Ok(axum::Json(json!({ "input_tokens": service.compute(count).await? })))
}

fn read(service: &Service, body: &Body) -> Result<Job> {
    body.refuse(&["compaction", "thread", "resumption"].map(|name| (name, Json::Null)))?;
    body.refuse_if_set(&["mcp_servers", "container", "output_config.task_budget"])?;
    unsupported::refuse_choices(body)?;
    let given: Fields = body.read()?;
    demand(!given.messages.is_empty(), "messages must hold at least one message")?;
    let tools: Vec<_> = given.tools.into_iter().map(GivenTool::with_examples).collect();
    if let Some(Tool { name, .. }) = tools.iter().find(|tool| tool.parameters.is_none()) {
        return Err(ApiError::invalid(format!(
            "the tool {name:?} has no input_schema, and server tools are not supported"
        )));
    }
    let mut chat = Chat { tools, ..Chat::default() };
    chat.messages.extend(given.system.map(|text| Message::new(Role::System, text.0)));
    for (index, message) in given.messages.into_iter().enumerate() {
        let invalid = |error| ApiError::invalid(format!("messages[{index}].content: {error}"));
        add_message(&mut chat.messages, message).map_err(invalid)?;
    }
    if let Some(last) = chat.messages.pop_if(|last| last.role == Role::Assistant && last.calls.is_empty()) {
        chat.prefill = last.content;
    }
    if let Some(GivenChoice { r#type, name, disable_parallel_tool_use }) = given.tool_choice {
        chat.single_call = disable_parallel_tool_use == Some(true);
        chat.choice = match (r#type.as_str(), name) {
            ("auto", _) => ToolChoice::Auto,
            ("none", _) => ToolChoice::None,
            ("any", _) => ToolChoice::Required,
            ("tool", Some(name)) => ToolChoice::Named(name),
            _ => {
                return Err(ApiError::invalid("tool_choice must be auto, none, any or a tool with its name"));
            }
        };
    }
    fields::job(service, body, Input::Chat(chat), Convention::OpenAi)
}

/// Each result of a tool becomes a message of its own, before the rest of the user's.
fn add_message(
    messages: &mut Vec<Message>,
    GivenMessage { role, content }: GivenMessage,
) -> serde_json::Result<()> {
    let blocks = match content {
        Json::String(text) => vec![Block::Text { text }],
        blocks => serde_json::from_value(blocks)?,
    };
    let (mut message, mut texts, before) = (Message::new(role, ""), Vec::new(), messages.len());
    for block in blocks {
        match block {
            Block::Text { text } => texts.push(text),
            Block::Thinking { thinking } => {
                fields::append(message.reasoning.get_or_insert_default(), &thinking)
            }
            Block::RedactedThinking => {}
            Block::ToolUse { id, name, input } => {
                message.calls.push(Call { id, name, arguments: input.into() })
            }
            Block::ToolResult { tool_use_id, content, is_error } => {
                let label = if is_error == Some(true) { "Error: " } else { "" };
                messages
                    .push(Message::result(tool_use_id, format!("{label}{}", content.unwrap_or_default().0)));
            }
        }
    }
    if !texts.is_empty() || messages.len() == before {
        messages.push(Message { content: texts.join("\n"), ..message });
    }
    Ok(())
}

struct Events(Blocks);

fn block(part: &Part, with_content: bool) -> Json {
    let shown = |text| if with_content { text } else { "" };
    match part {
        Part::Reasoning(text) => json!({ "type": "thinking", "thinking": shown(text), "signature": "" }),
        Part::Text(text) => json!({ "type": "text", "text": shown(text) }),
        Part::Call(CallText { id, name, arguments, .. }) => {
            // A stream's block opens with no input, and outside a stream each call is whole.
            let input: Map<_, _> = serde_json::from_str(shown(arguments)).unwrap_or_default();
            json!({ "type": "tool_use", "id": id, "name": name, "input": input })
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

/// Here the input's count leaves the cached tokens out.
fn usage(answer: &Answer) -> Json {
    let Usage { prompt, cached, generated, .. } = answer.usage();
    json!({ "input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": generated })
}

impl Wire for Events {
    fn whole(&mut self, answer: &Answer) -> Json {
        let choice = &answer.choices[0];
        json!({
            "id": format!("msg_{}", answer.head.id),
            "type": "message",
            "role": "assistant",
            "model": answer.head.model,
            "content": Json::from_iter(choice.parts.iter().map(|part| block(part, true))),
            "stop_reason": stop_reason(choice),
            "stop_sequence": answer.stop_of(0),
            "usage": usage(answer),
        })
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
                        Part::Call(call) => json!({ "type": "input_json_delta", "partial_json": call.arguments }),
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
