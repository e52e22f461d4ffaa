//! Turns a value into compact JSON as it is written, so that what has been passed on is always the start of JSON.
//!
//! One parser takes JSON, Python's literals and Gemma's notation, since none of them means something else in
//! another, and since models mix them up.

use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::cursor::{Cursor, Halt, Read};
use crate::chat::format::GEMMA_QUOTE;

/// The limit on nesting is below serde_json's, so that a call can come back within a request.
const MAX_DEPTH: usize = 100;
/// The quotes around a string. Of two that start alike, the longer comes first.
const QUOTES: &[&str] = &["\"\"\"", "\"", "'''", "'", GEMMA_QUOTE];

#[derive(Clone, Default)]
pub struct Value {
    pub json: String,
    /// For each open container, what closes it in the text and in JSON.
    closers: Vec<(&'static str, char)>,
    next: Next,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Next {
    #[default]
    Value,
    /// An item, or the container's end.
    Item,
    Key,
    Colon,
    /// A comma, or the container's end.
    Comma,
    String {
        quote: &'static str,
        is_key: bool,
    },
    Nothing,
}

/// A text as it stands between the quotes of a JSON string.
pub fn escaped(text: &str) -> String {
    let quoted = Json::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

impl Value {
    pub fn is_whole(&self) -> bool {
        self.next == Next::Nothing
    }

    /// Whether the value of this key of the outermost object comes next.
    pub fn awaits(&self, key: &str) -> bool {
        self.closers.len() == 1 && self.next == Next::Value && self.json.ends_with(&format!("\"{key}\":"))
    }

    /// Goes on as if `json` had been the next value.
    pub fn add(&mut self, json: &str) {
        self.json += json;
        self.next = if self.closers.is_empty() { Next::Nothing } else { Next::Comma };
    }

    pub fn step(&mut self, cursor: &mut Cursor) -> Read<()> {
        match (self.next, self.closers.last().copied()) {
            (Next::Item | Next::Comma, Some((written, closer))) if cursor.passes(written)? => {
                self.closers.pop();
                self.add(&closer.to_string());
            }
            // A comma waits until here, since JSON has none after the last item.
            (Next::Item, Some((_, closer))) => {
                self.json += if self.json.ends_with(['{', '[']) { "" } else { "," };
                self.next = if closer == '}' { Next::Key } else { Next::Value };
            }
            (Next::Comma, _) if cursor.passes(",")? => self.next = Next::Item,
            (Next::Key | Next::Value, _) if self.opens_string(cursor)? => {}
            (Next::Key, _) => {
                let key = cursor.word(|character| !":=,{}[]()<>\"'\n".contains(character))?;
                self.json += &Json::from(key.trim_end()).to_string();
                self.next = Next::Colon;
            }
            (Next::Colon, _) if cursor.passes(":")? || cursor.passes("=")? => {
                self.json.push(':');
                self.next = Next::Value;
            }
            (Next::Value, _) => self.value(cursor)?,
            (Next::String { quote, is_key }, _) => self.string(cursor, quote, is_key)?,
            _ => return Err(Halt::Malformed),
        }
        Ok(())
    }

    fn opens_string(&mut self, cursor: &mut Cursor) -> Read<bool> {
        cursor.peek()?;
        for &quote in QUOTES {
            if cursor.passes_exactly(quote)? {
                self.json.push('"');
                self.next = Next::String { quote, is_key: self.next == Next::Key };
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn value(&mut self, cursor: &mut Cursor) -> Read<()> {
        let (opener, closers) = match cursor.peek()? {
            _ if self.closers.len() > MAX_DEPTH => return Err(Halt::Malformed),
            '{' => ('{', ("}", '}')),
            '[' => ('[', ("]", ']')),
            // The outermost parentheses hold Python's keyword arguments, and any others a tuple.
            '(' if self.closers.is_empty() => ('{', (")", '}')),
            '(' => ('[', (")", ']')),
            _ => return scalar(cursor).map(|json| self.add(json)),
        };
        cursor.character()?;
        self.json.push(opener);
        self.closers.push(closers);
        self.next = Next::Item;
        Ok(())
    }

    fn string(&mut self, cursor: &mut Cursor, quote: &str, is_key: bool) -> Read<()> {
        if quote != GEMMA_QUOTE && cursor.passes_exactly("\\")? {
            self.json += &escaped(&unescape(cursor)?);
        } else if !closes_string(cursor, quote)? {
            self.json += &escaped(cursor.text_before(&['\\', '"', '\'', '<']));
        } else if is_key {
            self.json.push('"');
            self.next = Next::Colon;
        } else {
            self.add("\"");
        }
        Ok(())
    }
}

/// Passes the quote, if it comes next and ends a string. Gemma's strings have no escapes, so its quote ends one
/// only before punctuation.
fn closes_string(cursor: &mut Cursor, quote: &str) -> Read<bool> {
    let mut ahead = *cursor;
    let closes = ahead.passes_exactly(quote)? && (quote != GEMMA_QUOTE || ",:]}".contains({ ahead }.peek()?));
    if closes {
        *cursor = ahead;
    }
    Ok(closes)
}

/// A number keeps its digits, however many.
fn scalar<'a>(cursor: &mut Cursor<'a>) -> Read<&'a str> {
    match cursor.word(|character| character.is_ascii_alphanumeric() || "+-.".contains(character))? {
        "True" => Ok("true"),
        "False" => Ok("false"),
        "None" => Ok("null"),
        word => serde_json::from_str::<IgnoredAny>(word).map(|_| word).map_err(|_| Halt::Malformed),
    }
}

/// Reads what follows a backslash.
fn unescape(cursor: &mut Cursor) -> Read<String> {
    let code = match cursor.character()? {
        itself @ ('"' | '\'' | '\\' | '/') => itself.into(),
        'b' => 0x8,
        't' => 0x9,
        'n' => 0xA,
        'f' => 0xC,
        'r' => 0xD,
        'x' => hexadecimal(cursor, 2)?,
        'U' => hexadecimal(cursor, 8)?,
        'u' => match hexadecimal(cursor, 4)? {
            high @ 0xD800..0xDC00 if cursor.passes_exactly("\\u")? => {
                let units = [high as u16, hexadecimal(cursor, 4)? as u16];
                return String::from_utf16(&units).map_err(|_| Halt::Malformed);
            }
            code => code,
        },
        // An unknown escape keeps its backslash, as `\d` does in Python.
        other => return Ok(format!("\\{other}")),
    };
    char::from_u32(code).map(String::from).ok_or(Halt::Malformed)
}

fn hexadecimal(cursor: &mut Cursor, digits: usize) -> Read<u32> {
    (0..digits)
        .try_fold(0, |code, _| Ok(code << 4 | cursor.character()?.to_digit(16).ok_or(Halt::Malformed)?))
}
