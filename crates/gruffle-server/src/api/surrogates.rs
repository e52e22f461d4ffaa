//! Half an emoji in JSON. JavaScript's `slice` leaves one, and an agent then sends it again with every turn.

use std::borrow::Cow;

const ESCAPE_BYTES: usize = 6;

/// Replaces the escape of each UTF-16 surrogate that lacks its partner with that of U+FFFD.
pub fn mend(json: &[u8]) -> Cow<'_, [u8]> {
    let mut mended = Cow::Borrowed(json);
    let mut at = 0;
    while let Some(offset) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += offset;
        at += match (code_unit(json, at), code_unit(json, at + ESCAPE_BYTES)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => 2 * ESCAPE_BYTES,
            (Some(0xD800..=0xDFFF), _) => {
                mended.to_mut()[at..at + ESCAPE_BYTES].copy_from_slice(br"\uFFFD");
                ESCAPE_BYTES
            }
            _ => 2,
        };
    }
    mended
}

/// A call's arguments are JSON within a string, and so have escapes of their own.
pub fn mend_arguments(json: &str) -> String {
    String::from_utf8_lossy(&mend(json.as_bytes())).into_owned()
}

fn code_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lone_halves_are_replaced() {
        for (given, expected) in [
            (r"a\ud83d", r"a\uFFFD"),
            (r"\uDE00\ud83d\n", r"\uFFFD\uFFFD\n"),
            (r"\ud83d\ud83d\ude00\u00e9", r"\uFFFD\ud83d\ude00\u00e9"),
            (r"\\ud83d \\\ud83d", r"\\ud83d \\\uFFFD"),
            (r"\ud8 \", r"\ud8 \"),
        ] {
            assert_eq!(mend_arguments(given), expected);
        }
    }
}
