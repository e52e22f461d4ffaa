//! Choosing a prompt's landmarks, from what is known of its text and from what the cache holds of it.

use gruffle_core::PAGE_TOKENS;

use super::cache::Landmark;
use crate::chat::Outline;

/// How many of a prompt's last tokens the next turn may not repeat, such as those that open the reasoning.
const REWRITTEN_TOKENS: usize = 32;
/// A shared start is kept only if that saves this many pages, since a snapshot takes a step of its own.
const FEWEST_SAVED_PAGES: usize = 2;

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

/// The landmarks of a prompt of so many tokens, in their order, each with its count of pages.
pub fn landmarks(
    outline: Outline,
    tokens: usize,
    hit: CacheHit,
    is_recurrent: bool,
) -> Vec<(usize, Landmark)> {
    let end = tokens.saturating_sub(REWRITTEN_TOKENS) / PAGE_TOKENS;
    // A recurrent state cannot go back to a place before its start.
    let end = if is_recurrent { end.max(hit.reused.min(tokens / PAGE_TOKENS)) } else { end };
    let kind = if outline.ends_with_tool_result { Landmark::ToolResult } else { Landmark::Turn };
    let mut landmarks = match shared_start(outline, hit) {
        Some(pages) if pages >= end => return vec![(end, Landmark::Shared)],
        shared => Vec::from_iter(shared.map(|pages| (pages, Landmark::Shared))),
    };
    // Apps put files or reminders in or just before the user's last message, and move them on in the next turn.
    let known = landmarks.last().map_or(hit.reused, |&(pages, _)| pages);
    let is_worth_keeping =
        |&pages: &usize| pages >= known + FEWEST_SAVED_PAGES && end >= pages + FEWEST_SAVED_PAGES;
    let question = outline.before_questions.iter().map(|tokens| tokens / PAGE_TOKENS).find(is_worth_keeping);
    landmarks.extend(question.map(|pages| (pages, Landmark::Turn)));
    landmarks.push((end, kind));
    landmarks
}

/// Where a prompt parts from a cached one, a third is likely to part too. With none cached, the guess is the
/// end of the system prompt.
fn shared_start(outline: Outline, CacheHit { cached, reused, continues_a_chat }: CacheHit) -> Option<usize> {
    if continues_a_chat {
        None
    } else if cached >= reused + FEWEST_SAVED_PAGES {
        Some(cached)
    } else if reused > 0 {
        Some(reused)
    } else {
        Some(outline.system_tokens / PAGE_TOKENS).filter(|&pages| pages >= FEWEST_SAVED_PAGES)
    }
}
