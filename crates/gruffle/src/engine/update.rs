//! What an engine gives back: a request's tokens as text, and the reason that they end.

use super::stop::StopFilter;
use crate::{Decoder, RequestId, Tokenizer};

/// The next part of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Update {
    /// Whose reply this is.
    pub request: RequestId,
    /// The token that was drawn, unless the request asked for none.
    pub token: Option<u32>,
    /// New text. It is empty while a character or a possible stop string is incomplete.
    pub text: String,
    /// Set in a request's last update, and only there.
    pub finish: Option<Finish>,
}

/// How a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finish {
    /// Why.
    pub reason: FinishReason,
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// How many of those were in the cache already.
    pub reused_tokens: usize,
    /// Tokens drawn, counting an end token.
    pub generated_tokens: usize,
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it.
    EndToken,
    /// It reached one of the request's stop strings.
    Stop,
    /// It reached the request's most tokens.
    MaxTokens,
    /// Prompt and reply filled the context.
    ContextFull,
}

/// Turns one request's tokens into updates.
pub(super) struct Transcript {
    pub decoder: Decoder,
    pub stops: StopFilter,
    pub ignore_end_tokens: bool,
    pub max_tokens: usize,
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
}

/// A token from the scheduler.
pub(super) struct Drawn {
    pub request: RequestId,
    pub token: u32,
    pub reused_tokens: usize,
    /// Whether no other will follow.
    pub last: bool,
}

impl Transcript {
    pub fn push(&mut self, tokenizer: &Tokenizer, drawn: Drawn) -> Update {
        // A request for no tokens still computes its prompt, and so draws one.
        let token = (self.max_tokens > 0).then_some(drawn.token);
        self.generated_tokens += usize::from(token.is_some());
        let is_end = !self.ignore_end_tokens && token.is_some_and(|token| tokenizer.is_end(token));
        let mut text = token
            .filter(|_| !is_end)
            .map(|token| self.decoder.push(tokenizer.piece(token)))
            .unwrap_or_default();
        if is_end || drawn.last {
            text += &self.decoder.finish();
        }
        let (mut text, stopped) = self.stops.push(&text);
        let finish = self.reason(stopped, is_end, drawn.last).map(|reason| {
            text += &self.stops.finish();
            let Self { prompt_tokens, generated_tokens, .. } = *self;
            Finish { reason, prompt_tokens, reused_tokens: drawn.reused_tokens, generated_tokens }
        });
        Update { request: drawn.request, token, text, finish }
    }

    fn reason(&self, stopped: bool, is_end: bool, last: bool) -> Option<FinishReason> {
        if stopped {
            Some(FinishReason::Stop)
        } else if is_end {
            Some(FinishReason::EndToken)
        } else if self.generated_tokens == self.max_tokens {
            Some(FinishReason::MaxTokens)
        } else {
            last.then_some(FinishReason::ContextFull)
        }
    }
}
