//! Chats with tools and reasoning: into a prompt and a grammar, and from the model's text back into parts.

mod dialect;
mod grammar;
mod parser;
mod prompt;
mod syntax;

use serde_json::{Map, Value as Json, json};

pub use dialect::Dialect;
pub use parser::Parser;

use crate::error::{ApiError, Result, demand};

#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether an answer may hold only one call.
    pub single_call: bool,
    /// The start of the answer, for the model to continue.
    pub prefill: String,
    /// For the template, such as `enable_thinking`.
    pub variables: Map<String, Json>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// The call that a tool's message answers.
    pub call_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: Json,
}

#[derive(Clone, serde::Deserialize)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    #[serde(alias = "input_schema")]
    pub parameters: Option<Map<String, Json>>,
    /// Whether a call must fit the parameters even where the model is free not to make one.
    pub strict: Option<bool>,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// A stretch of an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    Call(Call),
}

impl Chat {
    /// The tools that the model is told of.
    fn offered(&self) -> &[Tool] {
        if self.choice == ToolChoice::None { &[] } else { &self.tools }
    }

    fn check(&self) -> Result<()> {
        demand(!self.messages.is_empty(), "a chat needs at least one message")?;
        let mut names = std::collections::HashSet::new();
        for Tool { name, .. } in &self.tools {
            let is_plain =
                !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "_-.:/".contains(it));
            demand(is_plain, format!("the tool name {name:?} must be made of letters, digits and _-.:/"))?;
            demand(names.insert(name), format!("two tools have the name {name:?}"))?;
        }
        match &self.choice {
            ToolChoice::Named(name) => {
                demand(names.contains(name), format!("tool_choice names {name:?}, which is no tool"))
            }
            ToolChoice::Required => {
                demand(!names.is_empty(), "tool_choice asks for a call, but there are no tools")
            }
            _ => Ok(()),
        }
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, calls: Vec::new(), call_id: None }
    }

    pub fn result(call_id: String, content: String) -> Self {
        Self { call_id: Some(call_id), ..Self::new(Role::Tool, content) }
    }
}

impl Call {
    /// From arguments that are JSON in a string, as OpenAI's are.
    pub fn parse(id: String, name: String, arguments: &str) -> Result<Self> {
        let not_json =
            |error| ApiError::invalid(format!("the arguments of call {id} are no JSON object: {error}"));
        let arguments = match arguments.trim() {
            "" => Map::new(),
            text => serde_json::from_str(text).map_err(not_json)?,
        };
        Ok(Self { id, name, arguments: arguments.into() })
    }
}

impl Tool {
    /// The schema of its arguments.
    pub fn schema(&self) -> Json {
        let Some(mut keywords) = self.parameters.clone() else {
            return json!({ "type": "object", "properties": {}, "additionalProperties": false });
        };
        keywords.entry("type").or_insert("object".into());
        keywords.into()
    }
}

impl Part {
    /// Appends `next`, if it continues this part.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let ((Self::Reasoning(text), Self::Reasoning(more)) | (Self::Text(text), Self::Text(more))) =
            (self, next)
        else {
            return false;
        };
        text.push_str(more);
        true
    }
}
