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
    /// The tokens before each of the user's last two messages, or a few less, if the chat ends with one. Otherwise 0.
    pub before_questions: [usize; 2],
    /// Whether the reply goes on with a round of tool calls.
    pub ends_with_tool_result: bool,
}

impl Outline {
    /// The outline of a chat whose prompt has these tokens.
    pub fn of(chat: &Chat, tokens: &[u32], tokenizer: &Tokenizer) -> Self {
        let turns = chat.messages.iter().filter(|message| message.role != Role::System);
        let first = turns.clone().next().map_or("", |message| message.content.trim());
        let last = turns.clone().next_back();
        let ends_with_question = last.is_some_and(|message| message.role == Role::User);
        let mut questions = turns.rev().filter(|message| ends_with_question && message.role == Role::User);
        let mut before = || places(questions.next()?.content.trim(), tokens, tokenizer).pop();
        let (later, earlier) = (before(), before());
        Self {
            system_tokens: places(first, tokens, tokenizer).first().copied().unwrap_or(0),
            before_questions: [earlier, later].map(Option::unwrap_or_default),
            ends_with_tool_result: last.is_some_and(|message| message.role == Role::Tool),
        }
    }
}

/// How many tokens come before each place at which the prompt has the start of a text.
fn places(text: &str, prompt: &[u32], tokenizer: &Tokenizer) -> Vec<usize> {
    let options = EncodeOptions::default().add_special(false).parse_special(false);
    let start = tokenizer
        .encode_with(String::from_iter(text.chars().take(SOUGHT_CHARS)), options)
        .unwrap_or_default();
    // The last token may merge with what follows it.
    let Some([sought @ .., _]) = start.get(UNSURE_TOKENS..).filter(|tokens| tokens.len() > 1) else {
        return Vec::new();
    };
    let windows = prompt.windows(sought.len()).skip(UNSURE_TOKENS).enumerate();
    windows.filter(|&(_, window)| window == sought).map(|(before, _)| before).collect()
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
        let expected = Outline { system_tokens, before_questions: [0, 0], ends_with_tool_result: true };
        assert_eq!(outline(&[system.clone(), user.clone()]).before_questions, [0, system_tokens]);
        assert_eq!(outline(&[system.clone(), user, result, system.clone()]), expected);
        assert_eq!(outline(&[system, Message::user("")]), Outline::default());
    }
}
