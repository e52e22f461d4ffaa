//! A compiled grammar, and its state within one reply.

use std::fmt;

use llguidance::Matcher;

/// The texts that a reply may be: see [`Request::grammar`](crate::Request::grammar).
pub struct Grammar {
    pub(super) matcher: Box<Matcher>,
    pub(crate) vocabulary: usize,
}

impl Grammar {
    /// Moves past text that the prompt already holds, and says whether the grammar allows it.
    pub(crate) fn consume(&mut self, text: &str) -> bool {
        let Ok(vocabulary) = self.matcher.tok_env() else { return false };
        let tokens = vocabulary.tok_trie().greedy_tokenize(text.as_bytes());
        tokens.is_empty() || self.matcher.consume_tokens(&tokens).is_ok()
    }

    /// Masks the logits, lets `draw` choose a token, and moves past it. Returns None if the grammar cannot go on.
    pub(crate) fn advance(
        &mut self,
        logits: &mut [f32],
        draw: impl FnOnce(&mut [f32]) -> u32,
    ) -> Option<u32> {
        let allowed = self.matcher.compute_mask_or_eos().ok()?;
        for (_, logit) in (0..).zip(&mut *logits).filter(|&(id, _)| !allowed.is_allowed(id)) {
            *logit = f32::NEG_INFINITY;
        }
        let token = Some(draw(logits)).filter(|&token| allowed.is_allowed(token))?;
        (self.matcher.is_stopped() || self.matcher.consume_token(token).is_ok()).then_some(token)
    }
}

/// Each clone has its own caches, so that one reply cannot use up another's limits.
impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self { matcher: Box::new(self.matcher.deep_clone()), ..*self }
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}
