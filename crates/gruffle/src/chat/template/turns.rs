//! Puts a history into the turns that a template expects.
//!
//! Each function changes a message only by what stands beside it, so that a chat's prompt stays a prefix of the next.

use std::mem;

use crate::chat::message::{Message, Role};

/// What the assistant says where the user spoke before it could answer.
const INTERRUPTED: &str = "(interrupted)";

/// Joins the opening system messages, and gives the text of each later one to a neighbour.
pub fn one_system(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::<Message>::new();
    let mut late = String::new();
    for mut message in messages {
        match (turns.last_mut(), message.role) {
            (Some(last), Role::System) => {
                let text = if last.role == Role::System { &mut last.content } else { &mut late };
                append(text, "\n\n", &message.content);
                continue;
            }
            // Nothing may come between a call and its results.
            (None, _) | (_, Role::Tool) => {}
            (Some(last), Role::User) if last.role != Role::User => {
                append(&mut late, "\n\n", &message.content);
                message.content = mem::take(&mut late);
            }
            _ => add_system_text(&mut turns, &mem::take(&mut late)),
        }
        turns.push(message);
    }
    add_system_text(&mut turns, &late);
    turns
}

fn add_system_text(turns: &mut Vec<Message>, text: &str) {
    match turns.last_mut() {
        _ if text.is_empty() => {}
        Some(last) if last.role == Role::User => append(&mut last.content, "\n\n", text),
        // At a message from the user, templates drop earlier reasoning or move the list of tools.
        Some(last) if last.role == Role::Tool => {
            append(&mut last.content, "\n\n", &format!("<system>\n{text}\n</system>"));
        }
        _ => turns.push(Message::user(text)),
    }
}

/// Makes the opening system messages the start of the user's first.
pub fn no_system(mut messages: Vec<Message>) -> Vec<Message> {
    let opening = opening_systems(&messages);
    let is_user_next = messages.get(opening).is_some_and(|next| next.role == Role::User);
    if opening > 0 {
        let mut text = String::new();
        for message in messages.drain(..opening + usize::from(is_user_next)) {
            append(&mut text, "\n\n", &message.content);
        }
        messages.insert(0, Message::user(text));
    }
    messages
}

/// Gives the user an empty first turn, unless the user speaks first.
pub fn user_first(mut messages: Vec<Message>) -> Vec<Message> {
    let opening = opening_systems(&messages);
    if messages.get(opening).is_none_or(|first| first.role != Role::User) {
        messages.insert(opening, Message::user(""));
    }
    messages
}

fn opening_systems(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role == Role::System).count()
}

/// Makes each result that follows no call a message from the user.
pub fn no_stray_results(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::<Message>::new();
    for message in messages {
        let is_stray = message.role == Role::Tool && !turns.last().is_some_and(is_mid_turn);
        turns.push(if is_stray { result_from_the_user(&message) } else { message });
    }
    turns
}

/// Joins the neighbours that are both the user's or both the assistant's.
pub fn join_neighbours(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::<Message>::new();
    for message in messages {
        let may_join = matches!(message.role, Role::User | Role::Assistant);
        match turns.last_mut().filter(|last| may_join && last.role == message.role) {
            Some(last) => {
                append(&mut last.content, "\n\n", &message.content);
                append(&mut last.reasoning, "\n\n", &message.reasoning);
                last.tool_calls.extend(message.tool_calls);
            }
            None => turns.push(message),
        }
    }
    turns
}

/// Ends the assistant's turn wherever the user speaks straight after a call or a result.
pub fn close_turns(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::<Message>::new();
    for message in messages {
        if message.role == Role::User && turns.last().is_some_and(is_mid_turn) {
            turns.push(Message::assistant(INTERRUPTED));
        }
        turns.push(message);
    }
    turns
}

/// Whether the assistant has yet to answer after this message, which is a call or a result.
fn is_mid_turn(message: &Message) -> bool {
    message.role == Role::Tool || !message.tool_calls.is_empty()
}

pub fn result_from_the_user(result: &Message) -> Message {
    Message::user(format!("<tool_response>\n{}\n</tool_response>", result.content))
}

pub fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        *text += separator;
    }
    *text += more;
}
