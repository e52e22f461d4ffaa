//! Chats with tools and reasoning: into a prompt and a grammar, and from the model's text back into parts.

mod channels;
mod dialect;
mod grammar;
mod prompt;
mod read;
mod style;
mod syntax;

use serde_json::{Map, Value as Json, json};

pub use channels::Channels;
pub use dialect::Dialect;
pub use read::Parser;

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
    /// Whether the client sent a content, so that an empty one is not the same as none.
    pub keeps_empty_content: bool,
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

/// A call in an answer, or a piece of one.
#[derive(Clone, Debug, PartialEq)]
pub struct CallText {
    pub id: String,
    pub name: String,
    /// The start of a JSON object, or the next piece of it.
    pub arguments: String,
    /// Whether the object is closed. Only a stream has calls that stay open.
    pub is_whole: bool,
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
    /// The model is told of all tools, so that the prompt stays in the cache, but may call only these.
    Among {
        names: Vec<String>,
        is_required: bool,
    },
}

/// Whether an answer starts with reasoning, and between which of the [markers](syntax::REASONING).
#[derive(Clone, Copy)]
enum Thought {
    None,
    Optional([&'static str; 3]),
    /// The prompt has opened it.
    Begun([&'static str; 3]),
    /// In messages of its own: see [`syntax::harmony`].
    Channel,
}

/// A stretch of an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    Call(CallText),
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
            let is_plain = !name.is_empty() && name.chars().all(Tool::allows_in_name);
            demand(is_plain, format!("the tool name {name:?} must be made of letters, digits and _-.:/"))?;
            demand(names.insert(name), format!("two tools have the name {name:?}"))?;
        }
        for name in self.choice.names().unwrap_or_default() {
            demand(names.contains(name), format!("tool_choice names {name:?}, which is no tool"))?;
        }
        demand(
            !self.choice.is_required() || !self.callable().is_empty(),
            "tool_choice asks for a call, but there are no tools",
        )
    }

    fn callable(&self) -> Vec<&Tool> {
        let is_chosen = |tool: &&Tool| self.choice.names().is_none_or(|names| names.contains(&tool.name));
        self.offered().iter().filter(is_chosen).collect()
    }
}

impl ToolChoice {
    fn is_required(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_) | Self::Among { is_required: true, .. })
    }

    /// The tools that it allows, unless that is all or none.
    fn names(&self) -> Option<&[String]> {
        match self {
            Self::Named(name) => Some(std::slice::from_ref(name)),
            Self::Among { names, .. } => Some(names),
            _ => None,
        }
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            keeps_empty_content: false,
            reasoning: None,
            calls: Vec::new(),
            call_id: None,
        }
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
            text => match serde_json::from_str(text) {
                // A stream may have ended within a call, and its chat must be able to go on.
                Err(error) if error.is_eof() => Map::from_iter([("unfinished_json".into(), text.into())]),
                parsed => parsed.map_err(not_json)?,
            },
        };
        Ok(Self { id, name, arguments: arguments.into() })
    }
}

impl Tool {
    fn allows_in_name(character: char) -> bool {
        character.is_alphanumeric() || "_-.:/".contains(character)
    }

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
    /// Its text, or its arguments.
    pub fn text(&self) -> &str {
        let (Self::Reasoning(text) | Self::Text(text) | Self::Call(CallText { arguments: text, .. })) = self;
        text
    }

    /// Appends `next`, if it continues this part.
    pub fn absorb(&mut self, next: &Self) -> bool {
        match (self, next) {
            (Self::Reasoning(text), Self::Reasoning(more)) | (Self::Text(text), Self::Text(more)) => {
                *text += more
            }
            (Self::Call(call), Self::Call(more)) if call.id == more.id => {
                call.arguments += &more.arguments;
                call.is_whole = more.is_whole;
            }
            _ => return false,
        }
        true
    }
}
