//! Texts and counts, as users give them.

use std::fs;
use std::io::{self, Read};
use std::num::ParseIntError;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

pub fn read_text(path: &Path) -> Result<String> {
    let read = || decode(&fs::read(path)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_stdin() -> Result<String> {
    let mut bytes = Vec::new();
    let read = io::stdin().read_to_end(&mut bytes).map_err(Into::into);
    read.and_then(|_| decode(&bytes)).context("cannot read standard input")
}

/// Decodes a text, and removes what editors add to it: a byte order mark, carriage returns and one final newline.
fn decode(bytes: &[u8]) -> Result<String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!malformed, "it is not UTF-8 text; save it as UTF-8");
    let mut text = text.replace("\r\n", "\n");
    text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
    Ok(text)
}

/// Reads `\n`, `\r`, `\t`, `\'`, `\"` and `\\`. A backslash before any other character stays.
pub fn unescape(text: &str) -> String {
    let escapes = [("\\n", "\n"), ("\\r", "\r"), ("\\t", "\t"), ("\\'", "'"), ("\\\"", "\"")];
    let replace_all =
        |part: &str| escapes.iter().fold(part.to_owned(), |part, (from, to)| part.replace(from, to));
    text.split("\\\\").map(replace_all).collect::<Vec<_>>().join("\\")
}

/// Parses a count for which, as in llama.cpp, a negative number means no limit.
pub fn parse_limit(text: &str) -> Result<usize> {
    Ok(usize::try_from(text.parse::<i64>()?).unwrap_or(usize::MAX))
}

/// A count that may be left to gruffle, which llama.cpp's -1 and 0 ask for.
#[derive(Clone, Copy, Default)]
pub struct CountOrAuto(pub Option<usize>);

impl FromStr for CountOrAuto {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(usize::try_from(text.parse::<i64>()?).ok().filter(|&count| count > 0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_read_from_the_left() {
        assert_eq!(unescape(r#"a\nb\\n\\\t\d\"\"#), "a\nb\\n\\\t\\d\"\\");
    }

    #[test]
    fn a_text_reads_the_same_however_it_was_saved() {
        let utf16: Vec<u8> = "\u{FEFF}é\r\nb\r\n\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in ["é\nb\n\n".as_bytes(), "\u{FEFF}é\r\nb\r\n\r\n".as_bytes(), &utf16] {
            assert_eq!(decode(bytes).unwrap(), "é\nb\n");
        }
        assert!(decode(b"caf\xE9").unwrap_err().to_string().contains("not UTF-8"));
    }
}
