//! Marks that follow places in a message's text through the template, and come out again afterwards.
//!
//! A mark is made of digits, because they pass unchanged through `tojson`, `trim`, `upper` and the like.

use crate::tokenizer::Tokenizer;

/// The octal digits of the number in a tag.
const TAG_DIGITS: usize = 11;

/// A mark for one rendering.
pub struct Mark(String);

impl Mark {
    /// A mark is random, so that no text holds it. Its only 9 comes first, so it cannot overlap the digits around it.
    pub fn random() -> Self {
        Self(format!("9{:022o}", getrandom::u64().expect("the system has a random source")))
    }

    /// Guards against injected control tokens: puts the mark inside each one that `text` spells out.
    pub fn guard(&self, tokenizer: &Tokenizer, text: &str) -> String {
        self.insert(text, tokenizer.control_token_offsets(text))
    }

    /// Puts the mark after the character at each of the sorted `offsets`.
    pub fn insert(&self, text: &str, offsets: impl Iterator<Item = usize>) -> String {
        let mut marked = String::with_capacity(text.len());
        let mut copied = 0;
        for start in offsets {
            let inside = (start + 1..).find(|&offset| text.is_char_boundary(offset)).unwrap_or(text.len());
            marked.extend([&text[copied..inside], &self.0]);
            copied = inside;
        }
        marked + &text[copied..]
    }

    /// Returns the text without its marks, and the offsets at which they stood.
    pub fn remove(&self, marked: &str) -> (String, Vec<usize>) {
        let mut text = String::with_capacity(marked.len());
        let mut offsets = Vec::new();
        for part in marked.split(&self.0) {
            text += part;
            offsets.push(text.len());
        }
        offsets.pop();
        (text, offsets)
    }

    /// The mark with a number, which tells one place from another.
    pub fn tag(&self, number: usize) -> String {
        format!("{}{number:0TAG_DIGITS$o}", self.0)
    }

    /// Cuts a text at its tags. Returns what precedes the first, and each tag's number with the text after it.
    pub fn split_at_tags<'a>(
        &'a self,
        tagged: &'a str,
    ) -> (&'a str, impl Iterator<Item = (Option<usize>, &'a str)>) {
        let mut parts = tagged.split(self.0.as_str());
        let first = parts.next().unwrap_or_default();
        let numbered = parts.map(|part| match part.split_at_checked(TAG_DIGITS) {
            Some((digits, rest)) => (usize::from_str_radix(digits, 8).ok(), rest),
            None => (None, part),
        });
        (first, numbered)
    }
}
