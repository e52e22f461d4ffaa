//! Plainer forms of a chat's messages, for a template that drops or refuses them as they are.

use std::collections::BTreeSet;
use std::mem;

use super::turns::{self, append, result_from_the_user};
use super::variables::arguments_of;
use crate::chat::format::{REASONING_MARKERS, ToolCallFormat};
use crate::chat::message::{Message, Role};

/// Rewrites are applied in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rewrite {
    /// A speaker's name goes before their text.
    InlineNames,
    /// Calls are spelled out in the assistant's text, and results become the user's.
    NoTools,
    OneSystem,
    NoSystem,
    UserFirst,
    NoStrayResults,
    JoinNeighbours,
    CloseTurns,
    /// The whole chat becomes one message from the user.
    Transcript,
}

pub type Rewrites = BTreeSet<Rewrite>;

/// The rewrites to try in turn, from the most faithful on.
pub fn attempts() -> impl Iterator<Item = Rewrites> {
    use Rewrite::*;
    const MILD: &[Rewrite] = &[InlineNames, OneSystem, UserFirst, NoStrayResults, JoinNeighbours, CloseTurns];
    let drastic: [&[_]; 3] = [&[NoSystem], &[NoTools], &[NoTools, NoSystem]];
    let mild = (0..=MILD.len()).map(|count| MILD[..count].to_vec());
    mild.chain(drastic.map(|more| [MILD, more].concat())).map(Rewrites::from_iter)
}

impl Rewrite {
    pub fn apply(self, mut messages: Vec<Message>, format: ToolCallFormat) -> Vec<Message> {
        match self {
            Self::InlineNames => {
                // A result's name is that of its tool, which the call already shows.
                messages.iter_mut().filter(|message| message.role != Role::Tool).for_each(inline_name);
                messages
            }
            Self::NoTools => results_from_the_user(spell_out_calls(messages, format)),
            Self::OneSystem => turns::one_system(messages),
            Self::NoSystem => turns::no_system(messages),
            Self::UserFirst => turns::user_first(messages),
            Self::NoStrayResults => turns::no_stray_results(messages),
            Self::JoinNeighbours => turns::join_neighbours(messages),
            Self::CloseTurns => turns::close_turns(messages),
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
