//! Turns tokens' bytes into text without splitting a character.

/// Joins the [pieces](crate::Tokenizer::piece) of a stream of tokens into whole characters.
///
/// However the bytes are cut up, the results add up to [`String::from_utf8_lossy`] of them all.
///
/// ```
/// let mut decoder = gruffle::Decoder::new();
/// assert_eq!(decoder.push(b"caf\xC3"), "caf");
/// assert_eq!(decoder.push(b"\xA9"), "é");
/// assert_eq!(decoder.finish(), "");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Decoder {
    /// The start of a character whose end has not come yet.
    pending: Vec<u8>,
}

impl Decoder {
    /// A decoder at the start of a text.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next bytes and returns the characters that they complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.pending.len() - if may_continue { tail.len() } else { 0 };
        self.take(settled)
    }

    /// Ends the text. A character that was cut short comes out as U+FFFD.
    pub fn finish(&mut self) -> String {
        self.take(self.pending.len())
    }

    fn take(&mut self, count: usize) -> String {
        String::from_utf8_lossy(self.pending.drain(..count).as_slice()).into_owned()
    }
}
