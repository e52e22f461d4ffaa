//! Finds control and user-defined tokens, which are matched whole before the rest of a text is merged.

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};

use super::error::{Result, TokenizerError};
use super::vocabulary::{Kind, Vocabulary};

/// Tokens that leave white space alone even in a vocabulary whose others do not.
const NEVER_STRIP: &[&[u8]] = &[b"<unk>", b"<s>", b"<|endoftext|>"];

/// A token, and where a text spells it.
#[derive(Clone, Copy)]
pub(super) struct Found {
    pub id: u32,
    pub start: usize,
    pub end: usize,
}

pub(super) struct Finder {
    spellings: AhoCorasick,
    ids: Vec<u32>,
    /// Whether a token takes in the white space that follows it.
    strips: bool,
}

impl Finder {
    pub fn new(vocabulary: &Vocabulary, kinds: &[Kind]) -> Result<Self> {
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
        Ok(Self { spellings, ids, strips: vocabulary.strips_after_special()? })
    }

    /// The tokens in `text` from left to right, the longest where several start at once.
    pub fn find(&self, text: &[u8]) -> impl Iterator<Item = Found> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let found = self.spellings.find(Input::new(text).range(end..))?;
            end = found.end();
            if self.strips && !NEVER_STRIP.contains(&&text[found.range()]) {
                end += text[end..].iter().take_while(|byte| matches!(byte, b' ' | b'\t'..=b'\r')).count();
            }
            Some(Found { id: self.ids[found.pattern()], start: found.start(), end })
        })
    }
}
