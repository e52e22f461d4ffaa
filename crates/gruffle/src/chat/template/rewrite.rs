//! Plainer forms of a chat's messages, for a template that drops or refuses them as they are.

use std::mem;

use super::variables::arguments_of;
use crate::chat::format::{REASONING_MARKERS, ToolCallFormat};
use crate::chat::message::{Message, Role};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rewrite {
    /// A speaker's name goes before their text.
    InlineNames,
    /// Later system messages and results without a call become the user's, and neighbours of one role are joined.
    StrictTurns,
    /// The opening system message becomes the user's.
    NoSystem,
    /// Calls are spelled out in the assistant's text, and results become the user's.
    NoTools,
    /// The whole chat becomes one message from the user.
    Transcript,
}

/// The rewrites to try in turn, from the most faithful on.
pub const ATTEMPTS: &[&[Rewrite]] = {
    use Rewrite::*;
    &[
        &[],
        &[InlineNames],
        &[InlineNames, StrictTurns],
        &[InlineNames, NoSystem, StrictTurns],
        &[InlineNames, NoTools, StrictTurns],
        &[InlineNames, NoTools, NoSystem, StrictTurns],
        &[InlineNames, NoTools, Transcript],
    ]
};

impl Rewrite {
    pub fn apply(self, mut messages: Vec<Message>, format: ToolCallFormat) -> Vec<Message> {
        match self {
            Self::InlineNames => {
                // A result's name is that of its tool, which the call already shows.
                messages.iter_mut().filter(|message| message.role != Role::Tool).for_each(inline_name);
                messages
            }
            Self::StrictTurns => strict_turns(messages),
            Self::NoSystem => {
                let opening = messages.iter_mut().take_while(|message| message.role == Role::System);
                opening.for_each(|message| message.role = Role::User);
                messages
            }
            Self::NoTools => results_from_the_user(spell_out_calls(messages, format)),
            Self::Transcript => {
                let line = |message: &Message| format!("{}: {}", message.role.name(), message.content);
                vec![Message::user(Vec::from_iter(messages.iter().map(line)).join("\n\n"))]
            }
        }
    }
}

/// Moves a message's name before its text, but after any reasoning there, which templates cut off.
pub fn inline_name(message: &mut Message) {
    let Some(name) = message.name.take() else { return };
    let content = &mut message.content;
    let reasoning_end = REASONING_MARKERS.iter().find_map(|markers| markers.end_of_reasoning(content));
    let start = reasoning_end
        .filter(|_| message.role == Role::Assistant)
        .map_or(0, |end| content.len() - content[end..].trim_start().len());
    content.insert_str(start, &format!("{name}: "));
}

fn strict_turns(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::<Message>::new();
    for mut message in messages {
        let last = turns.last();
        if message.role == Role::System && last.is_some_and(|last| last.role != Role::System) {
            message.role = Role::User;
        }
        let follows_call = last.is_some_and(|last| last.role == Role::Tool || !last.tool_calls.is_empty());
        if message.role == Role::Tool && !follows_call {
            message = result_from_the_user(&message);
        }
        match turns.last_mut().filter(|last| last.role == message.role && !follows_call) {
            Some(last) => {
                append(&mut last.content, "\n\n", &message.content);
                append(&mut last.reasoning, "\n\n", &message.reasoning);
                last.tool_calls = message.tool_calls;
            }
            None => turns.push(message),
        }
    }
    turns
}

/// Moves each message's calls to the end of its text, as the model would write them.
pub fn spell_out_calls(mut messages: Vec<Message>, format: ToolCallFormat) -> Vec<Message> {
    for message in &mut messages {
        let calls = mem::take(&mut message.tool_calls);
        let calls = Vec::from_iter(calls.iter().map(|call| (call.name.as_str(), arguments_of(call))));
        append(&mut message.content, "\n", &format.write(&calls));
    }
    messages
}

pub fn results_from_the_user(messages: Vec<Message>) -> Vec<Message> {
    let mut plain = Vec::<Message>::new();
    let mut follows_result = false;
    for mut message in messages {
        let is_result = message.role == Role::Tool;
        if is_result {
            message = result_from_the_user(&message);
        }
        // Many templates insist that the user and the assistant take turns.
        match plain.last_mut().filter(|_| follows_result && message.role == Role::User) {
            Some(results) => append(&mut results.content, "\n", &message.content),
            None => plain.push(message),
        }
        follows_result = is_result;
    }
    plain
}

fn result_from_the_user(result: &Message) -> Message {
    Message::user(format!("<tool_response>\n{}\n</tool_response>", result.content))
}

/// Gives each call a message of its own, which its result follows.
pub fn one_call_at_a_time(messages: Vec<Message>) -> Vec<Message> {
    let mut spread = Vec::new();
    let mut rest = messages.into_iter().peekable();
    while let Some(mut message) = rest.next() {
        if message.tool_calls.len() < 2 {
            spread.push(message);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| rest.next_if(|next| next.role == Role::Tool)));
        for call in mem::take(&mut message.tool_calls) {
            let result = results.iter().position(|result| result.tool_call_id.as_ref() == Some(&call.id));
            spread.push(Message { tool_calls: vec![call], ..message });
            spread.extend(result.map(|index| results.remove(index)));
            message = Message::assistant("");
        }
        spread.extend(results);
    }
    spread
}

fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        *text += separator;
    }
    *text += more;
}
