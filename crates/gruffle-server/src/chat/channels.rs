//! gpt-oss's turn as a text for people to read, since its markers are control tokens and would leave no trace.

use std::mem;
use std::sync::Arc;

use gruffle::{Engine, Request};

use super::{Dialect, Parser, Part};

/// Rewrites one turn of a model that answers in channels, with its reasoning between `<think>` and `</think>`.
pub struct Channels {
    parser: Parser,
    markers: Vec<u32>,
    is_thinking: bool,
    answer: String,
}

impl Channels {
    /// None if the engine's chats have no channels.
    pub fn of(engine: &Engine) -> Option<Self> {
        let dialect = Dialect::new(engine.chat_template().ok()?.clone(), Arc::clone(engine.tokenizer()));
        let (parser, markers) = dialect.channel_reader()?;
        Some(Self { parser, markers, is_thinking: false, answer: String::new() })
    }

    /// Makes the request's reply show the markers.
    pub fn prepare(&self, request: Request) -> Request {
        request.spell_out(self.markers.clone())
    }

    /// Takes the next piece of the reply, and returns what to show. `ended` says that no more follows.
    pub fn push(&mut self, text: &str, ended: bool) -> String {
        let mut shown = String::new();
        for part in self.parser.push(text, ended) {
            let is_thinking = matches!(part, Part::Reasoning(_));
            if mem::replace(&mut self.is_thinking, is_thinking) != is_thinking {
                shown += if is_thinking { "<think>\n" } else { "\n</think>\n\n" };
            }
            shown += part.text();
            self.answer += if is_thinking { "" } else { part.text() };
        }
        shown
    }

    /// The turn without its reasoning.
    pub fn into_answer(self) -> String {
        self.answer
    }
}
