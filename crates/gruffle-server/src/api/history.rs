//! A chat's messages, as any protocol collects them.

use gruffle::{Message, Role, ToolCall};
use serde_json::Value as Json;

use super::content::Content;
use super::surrogates;
use crate::error::{ApiError, Result};

const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Default)]
pub struct History {
    messages: Vec<Message>,
    /// The last message to which the user attached what the model cannot take, and the kind of that.
    attachment: Option<(usize, String)>,
}

impl History {
    pub fn add(&mut self, role: Role, Content { text, omitted }: Content) -> &mut Message {
        // A protocol whose results hold only text has a tool's images in a message from the user after them.
        let follows_result = self.messages.last().is_some_and(|last| last.role == Role::Tool);
        if let Some(kind) = omitted.filter(|_| role == Role::User && !follows_result) {
            self.attachment = Some((self.messages.len(), kind));
        }
        // A message from the user would start a new turn, at which some templates rewrite the earlier ones.
        let role =
            if role == Role::User && follows_result && is_reminder(&text) { Role::System } else { role };
        self.messages
            .push(Message::new(role, if role == Role::System { without_billing(text) } else { text }));
        self.messages.last_mut().expect("one was just added")
    }

    pub fn add_result(&mut self, call_id: String, result: Content) {
        self.add(Role::Tool, result).tool_call_id = Some(call_id);
    }

    /// Adds to the last message if it has this role, since a template takes consecutive items as one message.
    pub fn extend(&mut self, role: Role, content: Content) -> &mut Message {
        if self.messages.last().is_none_or(|last| last.role != role) {
            return self.add(role, content);
        }
        let last = self.messages.last_mut().expect("it has this role");
        append(&mut last.content, &content.text);
        last
    }

    /// Refuses an attachment that the user is asking about now, rather than have the model answer without it. One
    /// that already has its answer stays a note, or the chat could never go on.
    pub fn finish(self) -> Result<Vec<Message>> {
        let earlier = &self.messages[..self.messages.len().saturating_sub(1)];
        let last_answer = earlier.iter().rposition(|message| message.role == Role::Assistant);
        match self.attachment {
            Some((index, kind)) if Some(index) > last_answer => {
                Err(ApiError::invalid(format!("{kind} content is not supported, only text")))
            }
            _ => Ok(self.messages),
        }
    }
}

/// Arguments should be JSON within a string, but some clients send them bare, or leave out empty ones.
pub fn call(id: String, name: String, arguments: &Json) -> ToolCall {
    let arguments = match arguments {
        Json::String(text) => surrogates::mend_arguments(text),
        Json::Null => "{}".into(),
        bare => bare.to_string(),
    };
    ToolCall::new(id, name, arguments)
}

/// Adds a paragraph to a text, which may be empty.
pub fn append(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        *text += "\n\n";
    }
    *text += paragraph;
}

/// Whether a text is nothing but the notes that an agent adds to its tools' results.
fn is_reminder(text: &str) -> bool {
    let mut notes = text.trim().split_inclusive("</system-reminder>").peekable();
    notes.peek().is_some()
        && notes.all(|note| {
            note.trim_start().starts_with("<system-reminder>") && note.ends_with("</system-reminder>")
        })
}

/// Claude Code starts its system prompt with a line of `key=value;` pairs for Anthropic's accounts. It changes with
/// each request, so nothing after it would come from the cache. A proxy may have joined it to the next line.
fn without_billing(text: String) -> String {
    let start = text
        .match_indices(BILLING_HEADER)
        .map(|(at, _)| at)
        .find(|&at| at == 0 || text[..at].ends_with('\n'));
    let Some(start) = start else { return text };
    let mut rest = &text[start + BILLING_HEADER.len()..];
    loop {
        rest = rest.trim_start_matches([' ', ';']);
        let pair = rest.split([';', ' ', '\r', '\n']).next().unwrap_or_default();
        if !pair.contains('=') {
            return format!("{}{}", &text[..start], rest.trim_start_matches(['\r', '\n']));
        }
        rest = &rest[pair.len()..];
    }
}
