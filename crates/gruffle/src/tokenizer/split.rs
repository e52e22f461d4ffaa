//! Cuts text into the words within which BPE merges, in linear time.

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input};

/// One pass over the text. Both the matches and the text between them go on to the next pass.
pub(super) enum Rule {
    /// Cuts around each match of a pattern.
    Around(&'static str),
    /// Cuts around each match of a pattern of bytes, even within a character.
    AroundBytes(&'static str),
    /// Cuts around each match of a pattern that ends in `|\s+(?!\S)|\s+`, given without that ending. A look-ahead
    /// needs a backtracking engine, which long runs of white space exhaust, so [`Pass::next_match`] applies it.
    Words(&'static str),
}

pub(super) struct Splitter {
    passes: Vec<Pass>,
}

impl Splitter {
    pub fn new(rules: &[Rule]) -> Self {
        Self { passes: rules.iter().map(Pass::new).collect() }
    }

    /// Hands each word to `emit`. The words add up to `text`; bytes that are not UTF-8 stand alone.
    pub fn split<E>(&self, text: &[u8], emit: &mut impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        for chunk in text.utf8_chunks() {
            split_by(&self.passes, chunk.valid().as_bytes(), emit)?;
            chunk.invalid().chunks(1).try_for_each(&mut *emit)?;
        }
        Ok(())
    }
}

fn split_by<E>(
    passes: &[Pass],
    mut text: &[u8],
    emit: &mut impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((pass, later)) = passes.split_first() else { return emit(text) };
    while let Some((start, end)) = pass.next_match(text) {
        split_by(later, &text[..start], emit)?;
        split_by(later, &text[start..end], emit)?;
        text = &text[end..];
    }
    split_by(later, text, emit)
}

struct Pass(Regex);

impl Pass {
    /// The index of the pattern that [`Rule::Words`] adds.
    const WHITE_SPACE: usize = 1;

    fn new(rule: &Rule) -> Self {
        let patterns: &[&str] = match rule {
            Rule::Around(pattern) | Rule::AroundBytes(pattern) => &[pattern],
            Rule::Words(pattern) => &[pattern, r"\s+"],
        };
        let is_unicode = !matches!(rule, Rule::AroundBytes(_));
        let regex = Regex::builder()
            .syntax(syntax::Config::new().unicode(is_unicode).utf8(is_unicode))
            // A one-pass automaton serves capture groups alone, and is slow to build for Unicode classes.
            .configure(Regex::config().onepass(false))
            .build_many(patterns);
        Self(regex.expect("the patterns of the pre-tokenizers are valid"))
    }

    fn next_match(&self, text: &[u8]) -> Option<(usize, usize)> {
        // Most matches start at once, and an anchored search need not scan back for the start.
        let input = Input::new(text);
        let found =
            self.0.search(&input.clone().anchored(Anchored::Yes)).or_else(|| self.0.search(&input))?;
        let (start, end) = (found.start(), found.end());
        if found.pattern().as_usize() == Self::WHITE_SPACE && end < text.len() {
            // The last of several spaces belongs to the word that follows.
            let starts_character = |byte: &u8| !matches!(byte, 0x80..=0xBF);
            if let Some(last @ 1..) = text[start..end].iter().rposition(starts_character) {
                return Some((start, start + last));
            }
        }
        Some((start, end))
    }
}
