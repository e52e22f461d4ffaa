//! A place in text that is still growing.

/// Why a step of parsing cannot be taken. The step leaves its parser unchanged, and its cursor is not used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// More text will tell.
    Unfinished,
    Malformed,
}

pub type Read<T> = Result<T, Halt>;

/// What is left to read.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    /// Whether no more text will follow.
    pub has_ended: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(rest: &'a str, has_ended: bool) -> Self {
        Self { rest, has_ended }
    }

    /// Passes white space, and shows the character after it.
    pub fn peek(&mut self) -> Read<char> {
        self.rest = self.rest.trim_start();
        self.rest.chars().next().ok_or(Halt::Unfinished)
    }

    pub fn character(&mut self) -> Read<char> {
        let mut characters = self.rest.chars();
        let first = characters.next().ok_or(Halt::Unfinished)?;
        self.rest = characters.as_str();
        Ok(first)
    }

    /// Passes `text`, if it comes next.
    pub fn passes_exactly(&mut self, text: &str) -> Read<bool> {
        match self.rest.strip_prefix(text) {
            None if text.starts_with(self.rest) => Err(Halt::Unfinished),
            None => Ok(false),
            Some(rest) => {
                self.rest = rest;
                Ok(true)
            }
        }
    }

    /// Passes `text` if it comes next, ignoring white space in both.
    pub fn passes(&mut self, text: &str) -> Read<bool> {
        let mut ahead = *self;
        for wanted in text.chars().filter(|character| !character.is_whitespace()) {
            if ahead.peek()? != wanted {
                return Ok(false);
            }
            ahead.character()?;
        }
        *self = ahead;
        Ok(true)
    }

    pub fn expect(&mut self, text: &str) -> Read<()> {
        self.passes(text)?.then_some(()).ok_or(Halt::Malformed)
    }

    /// Passes white space, and then at least one character that `belongs`.
    pub fn word(&mut self, belongs: impl Fn(char) -> bool) -> Read<&'a str> {
        self.peek()?;
        let length = self.rest.find(|character| !belongs(character)).ok_or(Halt::Unfinished)?;
        Some(self.take(length)).filter(|word| !word.is_empty()).ok_or(Halt::Malformed)
    }

    /// Passes one character, and then all before the next of `stops`.
    pub fn text_before(&mut self, stops: &[char]) -> &'a str {
        let stop = self.rest.char_indices().skip(1).find(|(_, character)| stops.contains(character));
        self.take(stop.map_or(self.rest.len(), |(at, _)| at))
    }

    /// Catches up with a copy that has read on, and returns the text between them.
    pub fn advance_to(&mut self, ahead: Self) -> &'a str {
        self.take(self.rest.len() - ahead.rest.len())
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        taken
    }
}
