//! Ends a reply at a line, as editors ask of a completion: where its block ends, or once it has taken too long.

use std::time::{Duration, Instant};

#[derive(Clone, Debug, Default)]
pub struct LineLimits {
    pub min_indent: usize,
    pub time: Option<Duration>,
    first_token: Option<Instant>,
    /// The spaces and tabs since the last line break, until other text follows them.
    indent: Option<usize>,
}

impl LineLimits {
    /// Takes the text of the next token. If a limit ends the reply within it, cuts it there and returns true.
    pub fn cut(&mut self, text: &mut String) -> bool {
        let is_late =
            self.time.is_some_and(|time| self.first_token.get_or_insert_with(Instant::now).elapsed() >= time);
        let end = text.find(|character| match (character, &mut self.indent) {
            ('\n', indent) => {
                *indent = Some(0);
                is_late
            }
            (' ' | '\t', Some(indent)) => {
                *indent += 1;
                false
            }
            ('\r', _) => false,
            (_, indent) => indent.take().is_some_and(|indent| indent < self.min_indent),
        });
        end.inspect(|&end| text.truncate(end)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_ends_at_the_first_line_beyond_a_limit_however_it_is_split() {
        let text = "a\r\n\r\n\t b\n c\n";
        for (limits, expected) in [
            (LineLimits::default(), text),
            (LineLimits { min_indent: 2, ..LineLimits::default() }, "a\r\n\r\n\t b\n "),
            (LineLimits { time: Some(Duration::ZERO), ..LineLimits::default() }, "a\r"),
            (LineLimits { time: Some(Duration::MAX), ..LineLimits::default() }, text),
        ] {
            for split in 0..text.len() {
                let mut limits = limits.clone();
                let [mut first, mut second] = [&text[..split], &text[split..]].map(String::from);
                if !limits.cut(&mut first) {
                    limits.cut(&mut second);
                    first += &second;
                }
                assert_eq!(first, expected);
            }
        }
    }
}
