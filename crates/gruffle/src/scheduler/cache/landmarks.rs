//! The places at which later prompts are likely to start.
//!
//! Full attention can go on from any cached page. A sliding window or a recurrent state can only where it was kept,
//! and there is room to keep few. So they are kept at landmarks, of which a chat has at most one of each kind
//! after its shared start.

use std::collections::HashMap;

use super::pages::Prefix;

/// Why a prompt may start at some place. A landmark supersedes its chat's earlier ones of the same or a lesser kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Landmark {
    /// The end of an answer, which the next prompt repeats unless its template rewrites it.
    Answer,
    /// The end of a prompt that brings a tool's result.
    ToolResult,
    /// The end of any other prompt. At the user's next message, templates drop all reasoning from here on.
    Turn,
    /// The end of a start that several chats share, such as a system prompt. Nothing supersedes it.
    Shared,
}

/// The landmarks that have not been superseded.
#[derive(Default)]
pub struct Landmarks(HashMap<Prefix, Landmark>);

impl Landmarks {
    /// The landmarks among a sequence's prefixes, each with its count of pages.
    pub fn along(&self, prefixes: &[Prefix]) -> impl Iterator<Item = (usize, Landmark)> {
        (1..).zip(prefixes).filter_map(|(pages, prefix)| Some((pages, *self.0.get(prefix)?)))
    }

    /// Makes the last of `prefixes` a landmark, and returns the counts of pages of those that it supersedes.
    pub fn mark(&mut self, prefixes: &[Prefix], kind: Landmark) -> Vec<usize> {
        let Some((&last, earlier)) = prefixes.split_last() else { return Vec::new() };
        let gives_way = |&(_, other): &(usize, Landmark)| other <= kind && kind != Landmark::Shared;
        let superseded = Vec::from_iter(self.along(earlier).filter(gives_way).map(|(pages, _)| pages));
        superseded.iter().for_each(|pages| self.forget(prefixes[pages - 1]));
        self.0.entry(last).and_modify(|known| *known = kind.max(*known)).or_insert(kind);
        superseded
    }

    pub fn forget(&mut self, prefix: Prefix) {
        self.0.remove(&prefix);
    }
}
