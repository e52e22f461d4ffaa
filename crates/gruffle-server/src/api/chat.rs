//! The fields of a chat that all protocols spell alike.

use gruffle::{Chat, Ending, Role, Tool};
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::body::Body;
use crate::error::{Result, demand};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GivenRole {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

impl From<GivenRole> for Role {
    fn from(role: GivenRole) -> Self {
        match role {
            GivenRole::System => Self::System,
            GivenRole::User => Self::User,
            GivenRole::Assistant => Self::Assistant,
            GivenRole::Tool => Self::Tool,
        }
    }
}

#[derive(Deserialize)]
pub struct Function {
    name: String,
    description: Option<String>,
    #[serde(alias = "input_schema")]
    parameters: Option<Map<String, Json>>,
    strict: Option<bool>,
}

impl From<Function> for Tool {
    fn from(Function { name, description, parameters, strict }: Function) -> Self {
        let parameters = parameters.map_or(Json::Null, Json::Object);
        Self::new(name, description.unwrap_or_default(), parameters).strict(strict == Some(true))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Switches {
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Nested {
    chat_template_kwargs: Switches,
}

/// How a chat's prompt ends. As in llama.cpp, a last message from the assistant is continued unless a switch says
/// otherwise.
pub fn ending(body: &Body, chat: &Chat) -> Result<Ending> {
    let own: Switches = body.read()?;
    let nested = body.read::<Nested>()?.chat_template_kwargs;
    let continues = own.continue_final_message.or(nested.continue_final_message);
    let opens_message = own.add_generation_prompt.or(nested.add_generation_prompt);
    demand(
        continues != Some(true) || opens_message != Some(true),
        "continue_final_message and add_generation_prompt cannot both be true",
    )?;
    let can_continue =
        chat.messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    demand(
        continues != Some(true) || can_continue,
        "continue_final_message needs a last message from the assistant, without tool calls",
    )?;
    Ok(match (continues, opens_message) {
        (Some(true), _) => Ending::ContinueLast,
        (None, None) if can_continue => Ending::ContinueLast,
        (_, Some(false)) => Ending::Closed,
        _ => Ending::NewMessage,
    })
}
