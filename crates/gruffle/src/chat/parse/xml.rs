//! Turns `<parameter=key>text</parameter>` elements into a JSON object.
//!
//! The format has no escapes, so a value may hold `</parameter>` itself. That tag ends a value only if the next
//! element or the call's end follows, and if it does not match an opening tag within the value.

use std::collections::HashSet;

use serde_json::Value as Json;

use super::cursor::{Cursor, Halt, Read};
use super::value::escaped;
use crate::chat::exact_json::ExactJson;
use crate::chat::schema::{KINDS, kinds_of_argument};

const OPEN: &str = "<parameter=";
const CLOSE: &str = "</parameter>";
const CLOSE_FUNCTION: &str = "</function>";
/// What may follow the end of a function.
const AFTER_FUNCTION: &[&str] = &["</tool_call>", "<tool_call>", "<function="];

#[derive(Clone)]
pub struct Parameters {
    pub json: String,
    schema: Json,
    keys: HashSet<String>,
    /// How many elements are open within the value.
    depth: usize,
    next: Next,
}

#[derive(Clone, PartialEq)]
enum Next {
    Element,
    /// More of a value that can only be a string, and so can be streamed.
    String,
    /// More of a value whose type shows when it is whole.
    Typed {
        kinds: Vec<&'static str>,
        text: String,
    },
    Nothing,
}

impl Parameters {
    pub fn new(schema: Json) -> Self {
        Self { json: "{".into(), schema, keys: HashSet::new(), depth: 0, next: Next::Element }
    }

    pub fn is_whole(&self) -> bool {
        self.next == Next::Nothing
    }

    pub fn step(&mut self, cursor: &mut Cursor) -> Read<()> {
        if self.next == Next::Element {
            return self.open(cursor);
        }
        let more = self.text(cursor)?;
        match (&mut self.next, more) {
            (Next::Typed { text, .. }, Some(more)) => *text += more,
            (Next::Typed { kinds, text }, None) => self.json += &typed(text, kinds).to_string(),
            (_, more) => self.json += &more.map_or("\"".into(), escaped),
        }
        if more.is_none() {
            self.next = Next::Element;
        }
        Ok(())
    }

    fn open(&mut self, cursor: &mut Cursor) -> Read<()> {
        if cursor.passes(CLOSE_FUNCTION)? {
            self.json.push('}');
            self.next = Next::Nothing;
            return Ok(());
        }
        let key = opening_tag(cursor)?.ok_or(Halt::Malformed)?;
        // One line break on either side of a value is layout.
        cursor.passes_exactly("\n")?;
        let comma = if self.keys.is_empty() { "" } else { "," };
        self.json += &format!("{comma}{}:", Json::from(key));
        self.keys.insert(key.into());
        self.next = match kinds_of_argument(&self.schema, key) {
            kinds if kinds == ["string"] => {
                self.json.push('"');
                Next::String
            }
            kinds => Next::Typed { kinds, text: String::new() },
        };
        Ok(())
    }

    /// Passes more of a value and returns it, or passes the value's end and returns None.
    fn text<'a>(&mut self, cursor: &mut Cursor<'a>) -> Read<Option<&'a str>> {
        let mut ahead = *cursor;
        let starts_line = ahead.passes_exactly("\n")?;
        if ahead.passes_exactly(CLOSE)? {
            if self.depth == 0 && self.precedes_next(ahead)? {
                *cursor = ahead;
                return Ok(None);
            }
            self.depth = self.depth.saturating_sub(1);
        } else if starts_line && opens_element(ahead)? {
            self.depth += 1;
        } else {
            return Ok(Some(cursor.text_before(&['\n', '<'])));
        }
        Ok(Some(cursor.advance_to(ahead)))
    }

    /// Whether a new argument or the end of the call comes next.
    fn precedes_next(&self, mut cursor: Cursor) -> Read<bool> {
        if !cursor.passes(CLOSE_FUNCTION)? {
            return Ok(opening_tag(&mut cursor)?.is_some_and(|key| !self.keys.contains(key)));
        }
        for follower in AFTER_FUNCTION {
            match cursor.passes(follower) {
                Err(Halt::Unfinished) if cursor.has_ended => return Ok(true),
                Ok(false) => {}
                verdict => return verdict,
            }
        }
        Ok(false)
    }
}

/// Passes `<parameter=key>` and returns the key, if that comes next.
fn opening_tag<'a>(cursor: &mut Cursor<'a>) -> Read<Option<&'a str>> {
    if !cursor.passes(OPEN)? {
        return Ok(None);
    }
    match cursor.word(|character| !">\n".contains(character)) {
        Err(Halt::Malformed) => Ok(None),
        key => Ok(Some(key?).filter(|_| cursor.passes_exactly(">") == Ok(true))),
    }
}

/// Whether a line that holds only an opening tag comes next, as in a value that quotes a call.
fn opens_element(mut cursor: Cursor) -> Read<bool> {
    Ok({ cursor }.passes_exactly(OPEN)?
        && opening_tag(&mut cursor)?.is_some()
        && cursor.passes_exactly("\n")?)
}

/// A string has no quotes here, so only the schema tells the text `1` from the number.
fn typed(text: &str, kinds: &[&str]) -> ExactJson {
    let may_be_string = kinds.contains(&"string");
    let parsed = match if may_be_string { text } else { text.trim() } {
        // The templates write these three as Python does.
        "True" => Some(ExactJson::Bool(true)),
        "False" => Some(ExactJson::Bool(false)),
        "None" if kinds.contains(&"null") && kinds != KINDS => Some(ExactJson::Null),
        _ => ExactJson::parse(text).ok(),
    };
    let is_meant = |value: &ExactJson| match value {
        _ if !may_be_string => true,
        ExactJson::String(_) => false,
        ExactJson::Array(_) | ExactJson::Object(_) => kinds.contains(&value.kind()),
        _ => kinds.contains(&value.kind()) && text == text.trim(),
    };
    parsed.filter(is_meant).unwrap_or_else(|| ExactJson::String(text.into()))
}
