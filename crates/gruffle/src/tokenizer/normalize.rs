//! Unicode normalization, for the models whose tokenizers have it.

use std::borrow::Cow;

use unicode_normalization::UnicodeNormalization;

/// The text in NFC. Bytes that are not UTF-8 stay as they are, and nothing composes across them.
pub(super) fn nfc(text: &[u8]) -> Cow<'_, [u8]> {
    if text.is_ascii() {
        return text.into();
    }
    let mut composed = Vec::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        composed.extend(chunk.valid().nfc().collect::<String>().as_bytes());
        composed.extend(chunk.invalid());
    }
    composed.into()
}
