//! From a chat to its prompt.

use serde_json::json;

use super::caps::TemplateCaps;
use super::continuation::{self, Prefill};
use super::guard::guard_messages;
use super::mark::Mark;
use super::renderer::Renderer;
use super::rewrite;
use super::source::Templates;
use super::variables::Variables;
use crate::chat::conversation::{Chat, Ending};
use crate::chat::error::{ChatError, Result};
use crate::chat::format::{ReplyStart, harmony};
use crate::chat::message::Message;
use crate::grammar::AnswerFormat;
use crate::tokenizer::Tokenizer;

/// A rendered chat.
pub struct Prompt {
    pub text: String,
    /// The offsets of control tokens that a message spelled out, and that must stay text.
    typed: Vec<usize>,
    pub reply_start: ReplyStart,
    /// The start of the answer, if the prompt ends within it.
    pub answer_so_far: String,
}

impl Prompt {
    pub fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        Ok(tokenizer.encode_chat(&self.text, &self.typed)?)
    }
}

pub fn render(
    templates: &Templates,
    caps: &TemplateCaps,
    tokenizer: &Tokenizer,
    chat: &Chat,
) -> Result<Prompt> {
    let mark = Mark::random();
    let guard = |text: &str| mark.guard(tokenizer, text);
    let history = &chat.messages[..chat.messages.len() - usize::from(chat.continued().is_some())];
    let mut messages = guard_messages(history, &mark, &guard);
    if messages.is_empty() && chat.continued().is_some() {
        // Most templates fail on a chat without messages.
        messages.push(Message::user(""));
    }
    let mut renderer = Renderer::new(templates, caps, variables(chat, tokenizer, &guard));
    if !chat.offered_tools().is_empty() || caps.needs_tools {
        renderer.offer(chat.offered_tools(), &guard);
    }
    // The tools go in before the check, since a template may drop a system message without an error.
    let added = renderer.add_tools(&mut messages);
    let mut text = renderer.render_every_message(&messages).map_err(|error| match error {
        ChatError::Refused(reason) => ChatError::Refused(mark.remove(&reason).0),
        ChatError::Omitted(index) => ChatError::Omitted(index.saturating_sub(added)),
        other => other,
    })?;

    let mut reply_start = continuation::reply_start(&text, caps.format(), tokenizer);
    let mut answer_so_far = String::new();
    if let Some(last) = chat.continued() {
        let mut named = last.clone();
        rewrite::inline_name(&mut named);
        reply_start = Prefill::new(&named.reasoning, &named.content).write(&mut text, reply_start, &guard);
        answer_so_far = Prefill::new(&last.reasoning, &last.content).answer.unwrap_or_default().into();
    }
    // A grammar that the user wrote knows nothing of harmony's headers.
    if reply_start == ReplyStart::Header && matches!(chat.answer_format, AnswerFormat::Grammar(_)) {
        text += harmony::FINAL;
        reply_start = ReplyStart::Answer;
    }
    let (text, typed) = mark.remove(&text);
    Ok(Prompt { text, typed, reply_start, answer_so_far })
}

/// All variables but the messages and the tools.
fn variables(chat: &Chat, tokenizer: &Tokenizer, guard: &dyn Fn(&str) -> String) -> Variables {
    let spell = |token: Option<u32>| String::from_utf8_lossy(token.map_or(&[], |id| tokenizer.spelling(id)));
    let mut variables = Variables::new(&spell(tokenizer.bos()), &spell(tokenizer.eos()));
    for (name, value) in chat.variables.iter().filter(|(name, _)| *name != "tools") {
        variables.set_json(name, value, guard);
    }
    variables.set_json("add_generation_prompt", &json!(chat.ending != Ending::Closed), guard);
    variables
}
