//! What the prefix cache needs to know of a prompt's structure.

use super::conversation::Chat;
use super::message::Role;
use crate::tokenizer::{EncodeOptions, Tokenizer};

/// How much of a message's start is enough to find it in a prompt.
const SOUGHT_CHARS: usize = 256;
/// How many of a text's first tokens may differ within a prompt, as by a leading space.
const UNSURE_TOKENS: usize = 4;

/// Hints at where later prompts will part from this one. A wrong hint costs time, and changes no answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    /// The tokens before the user's first message, which hold the system prompt and the tools, or a few less.
    pub system_tokens: usize,
    /// Whether the reply goes on with a round of tool calls.
    pub ends_with_tool_result: bool,
}

impl Outline {
    /// The outline of a chat whose prompt has these tokens.
    pub fn of(chat: &Chat, tokens: &[u32], tokenizer: &Tokenizer) -> Self {
        let mut turns = chat.messages.iter().filter(|message| message.role != Role::System);
        let first = turns.clone().next().map_or("", |message| message.content.trim());
        Self {
            system_tokens: tokens_before(first, tokens, tokenizer).unwrap_or(0),
            ends_with_tool_result: turns.next_back().is_some_and(|message| message.role == Role::Tool),
        }
    }
}

fn tokens_before(text: &str, prompt: &[u32], tokenizer: &Tokenizer) -> Option<usize> {
    let options = EncodeOptions::default().add_special(false).parse_special(false);
    let start = tokenizer.encode_with(String::from_iter(text.chars().take(SOUGHT_CHARS)), options).ok()?;
    // The last token may merge with what follows it.
    let sought = start.split_last()?.1.get(UNSURE_TOKENS..).filter(|tokens| !tokens.is_empty())?;
    prompt.windows(sought.len()).position(|window| window == sought)?.checked_sub(UNSURE_TOKENS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::message::Message;
    use crate::model::synthetic::hollow;

    #[test]
    fn the_system_prompt_ends_at_the_users_text_and_a_reminder_starts_no_turn() {
        let tokenizer = Tokenizer::from_metadata(hollow("tiny:f32").metadata()).unwrap();
        let tokens = tokenizer.encode("system:Be brief;user:Why is that?;").unwrap();
        let outline = |messages: &[Message]| Outline::of(&Chat::new(messages), &tokens, &tokenizer);
        let (system, user) = (Message::system("Be brief"), Message::user(" Why is that?\n"));
        // The count falls short by the three bytes of the space that this vocabulary puts before a text.
        let system_tokens = tokenizer.encode("system:Be brief;us").unwrap().len();
        let result = Message { role: Role::Tool, ..Message::user("7") };
        let expected = Outline { system_tokens, ends_with_tool_result: true };
        assert_eq!(outline(&[system.clone(), user, result, system.clone()]), expected);
        assert_eq!(outline(&[system, Message::user("")]), Outline::default());
    }
}
