//! Budget forcing: once reasoning has used its tokens, the marker that closes it is drawn, and the model answers.

use std::collections::VecDeque;
use std::mem;

use crate::scheduler::Steering;
use crate::tokenizer::{EncodeOptions, Tokenizer};

pub struct ReasoningBudget {
    tokens: usize,
    /// What is said before the closing marker.
    message: String,
    /// The tokens of the message and the closing marker that are still to be drawn, once the budget is spent.
    closer: VecDeque<u32>,
}

impl ReasoningBudget {
    pub fn new(tokens: usize, message: &str) -> Self {
        // With no reasoning at all, there is none to round off.
        let message = if tokens == 0 { String::new() } else { message.into() };
        Self { tokens, message, closer: VecDeque::new() }
    }

    /// Decides how the token after `last` is drawn. `close` is the marker that would end the reasoning, if the model
    /// is reasoning, and `spent` counts its tokens so far.
    pub fn steer(
        &mut self,
        tokenizer: &Tokenizer,
        close: Option<&str>,
        spent: usize,
        last: Option<u32>,
    ) -> Steering {
        // A device may be one draw ahead, so the host takes over one token before the budget is spent.
        let Some(close) = close.filter(|_| spent + 1 >= self.tokens) else {
            self.closer.clear();
            return Steering::Free;
        };
        if spent < self.tokens {
            return Steering::OnHost;
        }
        // A grammar can put the marker off, as within a character, and the marker then starts again.
        if self.closer.pop_front() != last || self.closer.is_empty() {
            let options = EncodeOptions::default().add_special(false);
            // The message is said once, however often the marker starts again.
            let encode = |text: &str| tokenizer.encode_with(text, options).unwrap_or_default();
            let message = Some(mem::take(&mut self.message)).filter(|message| !message.is_empty());
            self.closer = message.as_deref().into_iter().chain([close]).flat_map(encode).collect();
        }
        self.closer.front().map_or(Steering::Free, |&token| Steering::Forced(token))
    }
}
