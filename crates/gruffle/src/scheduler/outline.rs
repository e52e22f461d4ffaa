//! Choosing a prompt's landmarks, from what is known of its text and from what the cache holds of it.

use gruffle_core::PAGE_TOKENS;

use super::cache::Landmark;

/// How many of a prompt's last tokens the next turn may not repeat, such as those that open the reasoning.
const REWRITTEN_TOKENS: usize = 32;
/// A shared start is kept only if that saves this many pages, since a snapshot takes a step of its own.
const FEWEST_SAVED_PAGES: usize = 2;

/// What is known of a prompt's structure.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outline {
    /// The tokens in the first message, which is the system prompt if there is one.
    pub first_message: usize,
    pub ends_with_tool_result: bool,
}

/// What the prefix cache holds of a prompt.
#[derive(Clone, Copy)]
pub struct CacheHit {
    /// The leading pages that full attention holds.
    pub cached: usize,
    /// The leading pages that every kind of layer holds, after which the sequence starts.
    pub reused: usize,
    /// Whether the cached pages reach the end of an earlier prompt or answer.
    pub continues_a_chat: bool,
}

impl Outline {
    /// The landmarks of a prompt of so many tokens, in their order, each with its count of pages.
    pub fn landmarks(self, tokens: usize, hit: CacheHit, is_recurrent: bool) -> Vec<(usize, Landmark)> {
        let end = tokens.saturating_sub(REWRITTEN_TOKENS) / PAGE_TOKENS;
        // A recurrent state cannot go back to a place before its start.
        let end = if is_recurrent { end.max(hit.reused.min(tokens / PAGE_TOKENS)) } else { end };
        let kind = if self.ends_with_tool_result { Landmark::ToolResult } else { Landmark::Turn };
        let shared = self.shared_start(hit).filter(|&pages| pages < end);
        shared.map(|pages| (pages, Landmark::Shared)).into_iter().chain([(end, kind)]).collect()
    }

    /// Where a prompt parts from a cached one, a third is likely to part too. With none cached, the guess is the
    /// end of the first message.
    fn shared_start(self, CacheHit { cached, reused, continues_a_chat }: CacheHit) -> Option<usize> {
        if continues_a_chat {
            None
        } else if cached >= reused + FEWEST_SAVED_PAGES {
            Some(cached)
        } else if reused > 0 {
            Some(reused)
        } else {
            Some(self.first_message / PAGE_TOKENS).filter(|&pages| pages >= FEWEST_SAVED_PAGES)
        }
    }
}
