//! A chat: its messages, its tools, and what is asked of the reply.

use std::collections::HashSet;

use serde_json::{Map, Value as Json};

use super::error::{Result, ensure};
use super::message::{Message, Role};
use super::tool::{Tool, ToolChoice};
use crate::grammar::AnswerFormat;

/// Messages, with the tools that the model may call and what is asked of its reply.
///
/// ```no_run
/// # use gruffle::{Chat, Engine, Message, Model, Options, Request, Tool};
/// # let mut engine = Engine::new(&Model::open("model.gguf")?, Options::default())?;
/// let clock = Tool::new("get_time", "Gives the local time.", serde_json::Value::Null);
/// let mut chat = Chat::new([Message::user("What time is it?")]).tools([clock]);
/// loop {
///     let message = engine.generate(Request::chat(&chat))?.message()?;
///     chat.messages.push(message.clone());
///     if message.tool_calls.is_empty() {
///         break println!("{}", message.content);
///     }
///     chat.messages.extend(message.tool_calls.iter().map(|call| Message::tool(&call.id, "09:30")));
/// }
/// # Ok::<(), gruffle::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Chat {
    /// All turns so far. The text of each reaches the prompt, whatever roles the template knows.
    pub messages: Vec<Message>,
    /// The tools that the model is told of.
    pub tools: Vec<Tool>,
    /// Whether the model may or must call a tool, and which.
    pub tool_choice: ToolChoice,
    /// Whether one reply may hold several calls. It may by default.
    pub parallel_tool_calls: bool,
    /// Whether a call arrives in pieces from when its name is known. By default it arrives once it is whole.
    pub stream_tool_calls: bool,
    /// What the answer must fit. The model may reason before an answer that a schema holds.
    pub answer_format: AnswerFormat,
    /// More variables for the template, such as `reasoning_effort`.
    pub variables: Map<String, Json>,
    /// How the prompt ends.
    pub ending: Ending,
}

/// How the prompt of a [`Chat`] ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// With the opening of a new message from the assistant: transformers' `add_generation_prompt`.
    #[default]
    NewMessage,
    /// Within the last message, which is the assistant's and has no tool calls: transformers'
    /// `continue_final_message`. The reply holds only what the model adds.
    ContinueLast,
    /// After the last message, with no other opened.
    Closed,
}

impl Chat {
    /// A chat without tools that asks for the assistant's next message.
    pub fn new(messages: impl Into<Vec<Message>>) -> Self {
        Self {
            messages: messages.into(),
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            stream_tool_calls: false,
            answer_format: AnswerFormat::Text,
            variables: Map::new(),
            ending: Ending::NewMessage,
        }
    }

    /// Sets the tools that the model is told of.
    pub fn tools(self, tools: impl IntoIterator<Item = Tool>) -> Self {
        Self { tools: tools.into_iter().collect(), ..self }
    }

    /// Sets whether the model may or must call a tool, and which.
    pub fn tool_choice(self, tool_choice: ToolChoice) -> Self {
        Self { tool_choice, ..self }
    }

    /// Sets whether one reply may hold several calls.
    pub fn parallel_tool_calls(self, parallel_tool_calls: bool) -> Self {
        Self { parallel_tool_calls, ..self }
    }

    /// Sets whether a call arrives in pieces, from when its name is known.
    pub fn stream_tool_calls(self, stream_tool_calls: bool) -> Self {
        Self { stream_tool_calls, ..self }
    }

    /// Sets what the answer must fit.
    pub fn answer_format(self, answer_format: AnswerFormat) -> Self {
        Self { answer_format, ..self }
    }

    /// Turns reasoning on or off where the template has that switch, which is the variable `enable_thinking`.
    pub fn reasoning(self, enabled: bool) -> Self {
        self.variable("enable_thinking", enabled)
    }

    /// Gives the template one more variable.
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<Json>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Sets how the prompt ends.
    pub fn ending(self, ending: Ending) -> Self {
        Self { ending, ..self }
    }

    /// The tools that the model is told of.
    pub(super) fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    /// The offered tools that the tool choice allows.
    pub(super) fn callable_tools(&self) -> Vec<&Tool> {
        let is_chosen =
            |tool: &&Tool| self.tool_choice.names().is_none_or(|names| names.contains(&tool.name));
        self.offered_tools().iter().filter(is_chosen).collect()
    }

    /// The message that the model continues, if it continues one.
    pub(super) fn continued(&self) -> Option<&Message> {
        self.messages.last().filter(|_| self.ending == Ending::ContinueLast)
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure(!self.messages.is_empty(), "a chat needs at least one message")?;
        ensure(
            self.continued().is_none_or(|last| last.role == Role::Assistant && last.tool_calls.is_empty()),
            "only a last message from the assistant, without tool calls, can be continued",
        )?;
        let mut names = HashSet::new();
        for Tool { name, parameters, .. } in &self.tools {
            let is_plain = !name.is_empty() && name.chars().all(Tool::allows_in_name);
            ensure(is_plain, format!("the tool name {name:?} must be made of letters, digits and _-.:/"))?;
            ensure(names.insert(name), format!("two tools have the name {name:?}"))?;
            ensure(
                parameters.is_object() || parameters.is_null(),
                format!("the parameters of the tool {name:?} are no JSON schema of an object"),
            )?;
        }
        for name in self.tool_choice.names().unwrap_or_default() {
            ensure(names.contains(name), format!("tool_choice names {name:?}, which is no tool"))?;
        }
        ensure(
            !self.tool_choice.is_required() || !self.callable_tools().is_empty(),
            "tool_choice asks for a call, but there are no tools",
        )
    }
}

impl<T: Into<Vec<Message>>> From<T> for Chat {
    fn from(messages: T) -> Self {
        Self::new(messages)
    }
}

impl From<&Chat> for Chat {
    fn from(chat: &Chat) -> Self {
        chat.clone()
    }
}
