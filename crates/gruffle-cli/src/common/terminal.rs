//! Keeps a terminal from taking text as commands.
//!
//! Answers, model files, hubs and clients can all hold escape sequences, which could rewrite the screen or fill
//! the clipboard. Every sequence starts with a control character, so it is enough to show each of those as text.

use std::io::{self, IsTerminal, Write};
use std::mem;

/// A writer that spells out control characters as in `\u001b`, which keeps JSON valid. Tabs and line ends stay.
///
/// Each write must hold whole characters, as those of `write!` do.
pub struct Inert<W> {
    inner: W,
    /// Whether a carriage return is held back, which is harmless only if a line feed follows it.
    holds_return: bool,
}

impl<W: Write> Inert<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, holds_return: false }
    }
}

impl<W: Write> Write for Inert<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut shown = String::with_capacity(bytes.len());
        for character in String::from_utf8_lossy(bytes).chars() {
            if mem::replace(&mut self.holds_return, character == '\r') && character != '\n' {
                push_visible(&mut shown, '\r');
            }
            match character {
                '\r' => {}
                '\n' | '\t' => shown.push(character),
                _ => push_visible(&mut shown, character),
            }
        }
        self.inner.write_all(shown.as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

fn push_visible(text: &mut String, character: char) {
    match character.is_control() {
        true => *text += &format!("\\u{:04x}", u32::from(character)),
        false => text.push(character),
    }
}

/// Spells out every control character of a name, so that it also stays on its line.
pub fn one_line(name: &str) -> String {
    let mut shown = String::new();
    name.chars().for_each(|character| push_visible(&mut shown, character));
    shown
}

/// Standard output, which is inert on a terminal. A pipe or a file gets the bytes as they are.
pub fn stdout() -> Box<dyn Write> {
    let out = io::stdout();
    if out.is_terminal() { Box::new(Inert::new(out)) } else { Box::new(out) }
}

/// Standard error, which is always inert, since a log in a file is read on a terminal later.
pub fn stderr() -> Inert<io::Stderr> {
    Inert::new(io::stderr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_text_wherever_the_writes_are_cut() {
        let text = "é\x1b]0;a\x07\u{9b}2J\x7f\tb\r\nc\rd\x08\n";
        for (cut, _) in text.char_indices() {
            let mut out = Inert::new(Vec::new());
            write!(out, "{}{}", &text[..cut], &text[cut..]).unwrap();
            assert_eq!(out.inner, "é\\u001b]0;a\\u0007\\u009b2J\\u007f\tb\nc\\u000dd\\u0008\n".as_bytes());
        }
    }
}
