//! Shortens a chat that is too long, for a client that allows it.

use gruffle::{Chat, ChatFormat, Message, Role};

use crate::error::Result;

/// Drops the oldest messages until the chat fits and leaves room for an answer, or until no more can go. System
/// messages, the user's last message and the last turn always stay.
pub fn shorten(chat: &mut Chat, format: &ChatFormat, context: usize, max_tokens: usize) -> Result<()> {
    // The last token of an answer needs no place in the context.
    let most = context - max_tokens.saturating_sub(1).min(context / 8);
    if format.encode(chat)?.len() <= most {
        return Ok(());
    }
    let all = std::mem::take(&mut chat.messages);
    // Half as many bytes as the context has tokens are about an eighth of it.
    let cuts = cuts(&all, context / 2);
    let first_that_fits = cuts.partition_point(|&cut| {
        chat.messages = without_start(&all, cut);
        format.encode(chat).is_ok_and(|tokens| tokens.len() > most)
    });
    chat.messages = without_start(&all, *cuts.get(first_that_fits).or(cuts.last()).unwrap_or(&0));
    Ok(())
}

/// The places at which the rest of a chat may start. A call stays with its results, and an answer with its question.
///
/// They lie `stride` bytes apart, counted from the chat's start. So the next turns are cut in the same place, and
/// find their prompt in the cache.
fn cuts(messages: &[Message], stride: usize) -> Vec<usize> {
    let question = last_question(messages);
    let can_start = |index: usize| match messages[index].role {
        Role::User => true,
        Role::Assistant => Some(index) > question,
        _ => false,
    };
    let last = (0..messages.len()).rfind(|&index| can_start(index));
    let mut cuts = Vec::new();
    let mut passed = 0;
    for (index, message) in messages.iter().enumerate() {
        if can_start(index) && (passed >= stride || [question, last].contains(&Some(index))) {
            cuts.push(index);
            passed = 0;
        }
        if message.role != Role::System {
            passed += message.content.len()
                + message.tool_calls.iter().map(|call| call.arguments.len()).sum::<usize>();
        }
    }
    cuts
}

fn last_question(messages: &[Message]) -> Option<usize> {
    messages.iter().rposition(|message| message.role == Role::User)
}

fn without_start(messages: &[Message], cut: usize) -> Vec<Message> {
    let question = last_question(messages);
    let stays = |&(index, message): &(usize, &Message)| {
        index >= cut || message.role == Role::System || Some(index) == question
    };
    messages.iter().enumerate().filter(stays).map(|(_, message)| message.clone()).collect()
}
