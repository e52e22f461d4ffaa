//! Tools, and the model's calls of them.

use serde_json::{Value as Json, json};

use crate::grammar::schema::Demand;

/// A function that the model may ask the program to run.
///
/// ```
/// let city = serde_json::json!({ "properties": { "city": { "type": "string" } }, "required": ["city"] });
/// let tool = gruffle::Tool::new("get_weather", "Gives today's weather in a city.", city).strict(true);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tool {
    /// The name that the model calls it by, made of letters, digits and `_-.:/`.
    pub name: String,
    /// What the tool does and when to use it, for the model to read.
    pub description: String,
    /// The JSON schema of its arguments, which are an object. Null means that it takes none.
    pub parameters: Json,
    /// Whether a grammar always holds its calls to the schema. A keyword that cannot be enforced is then an error, and
    /// is otherwise passed over.
    pub strict: bool,
}

impl Tool {
    /// A tool that is not [strict](Self::strict).
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Json) -> Self {
        Self { name: name.into(), description: description.into(), parameters, strict: false }
    }

    /// Sets whether a grammar always holds its calls to the schema.
    #[must_use]
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    pub(super) fn allows_in_name(character: char) -> bool {
        character.is_alphanumeric() || "_-.:/".contains(character)
    }

    /// The schema of its arguments, which always says that they are an object.
    pub(super) fn schema(&self) -> Json {
        let Some(mut keywords) = self.parameters.as_object().cloned() else {
            return json!({ "type": "object", "properties": {}, "additionalProperties": false });
        };
        keywords.insert("type".into(), "object".into());
        keywords.into()
    }

    pub(super) fn demand(&self) -> Demand<'_> {
        Demand { tool: Some(&self.name), schema: self.schema(), is_strict: self.strict }
    }
}

/// The model's request to run a [`Tool`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// What [`Message::tool`](crate::Message::tool) names the call by.
    pub id: String,
    /// The tool's name. Without a grammar, a model can make one up.
    pub name: String,
    /// A JSON object as text, in which each number has the digits that the model wrote.
    pub arguments: String,
    /// Whether the arguments are closed. They always are, unless the chat
    /// [streams its calls](crate::Chat::stream_tool_calls). A call that stays open must not be run.
    pub is_complete: bool,
}

impl ToolCall {
    /// A call that the model made earlier, for a chat's history.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into(), is_complete: true }
    }
}

/// Whether the model may or must call a tool, and which.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model answers in text or calls any tools.
    #[default]
    Auto,
    /// The model is not told of the tools.
    None,
    /// The model must call at least one tool.
    Required,
    /// The model must call this tool, once.
    Named(String),
    /// The model is told of all tools, so that the prompt stays in the prefix cache, but may call only some.
    Among {
        /// The tools that it may call.
        names: Vec<String>,
        /// Whether it must call one of them.
        is_required: bool,
    },
}

impl ToolChoice {
    pub(super) fn is_required(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_) | Self::Among { is_required: true, .. })
    }

    /// The tools that the choice allows, unless it allows all or none.
    pub(super) fn names(&self) -> Option<&[String]> {
        match self {
            Self::Named(name) => Some(std::slice::from_ref(name)),
            Self::Among { names, .. } => Some(names),
            Self::Auto | Self::None | Self::Required => None,
        }
    }
}
