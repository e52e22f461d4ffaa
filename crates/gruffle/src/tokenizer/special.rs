//! Finds control and user-defined tokens, which are matched whole before the rest of a text is merged.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::error::{Result, TokenizerError};
use super::vocabulary::{TokenType, Vocabulary};

/// A token, and where a text spells it.
#[derive(Clone, Copy)]
pub(super) struct Found {
    pub id: u32,
    pub start: usize,
    pub end: usize,
}

pub(super) struct Matcher {
    spellings: AhoCorasick,
    ids: Vec<u32>,
}

impl Matcher {
    pub fn new(vocabulary: &Vocabulary, kinds: &[TokenType]) -> Result<Self> {
        let (ids, spellings): (Vec<u32>, Vec<&[u8]>) = vocabulary
            .tokens()
            .filter(|(_, spelling, kind)| kinds.contains(kind) && !spelling.is_empty())
            .map(|(id, spelling, _)| (id, spelling))
            .unzip();
        let spellings = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::NoncontiguousNFA))
            .build(spellings)
            .map_err(|error| TokenizerError::Damaged(format!("it has too many special tokens ({error})")))?;
        Ok(Self { spellings, ids })
    }

    /// The tokens in `text` from left to right, the longest where several start at once.
    pub fn find(&self, text: &[u8]) -> impl Iterator<Item = Found> {
        let matches = self.spellings.find_iter(text);
        matches.map(|found| Found { id: self.ids[found.pattern()], start: found.start(), end: found.end() })
    }
}
