//! Python's ways with values, where minijinja's differ.

use std::fmt;
use std::sync::{Arc, LazyLock};

use minijinja::value::{Object, ObjectRepr, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;
use regex_automata::meta::Regex;

/// What `str.strip` removes: Unicode's white space and four ASCII separators.
const WHITE_SPACE: &str = "\t\n\x0B\x0C\r\x1C\x1D\x1E\x1F \u{85}\u{A0}\u{1680}\u{2000}\u{2001}\u{2002}\u{2003}\
    \u{2004}\u{2005}\u{2006}\u{2007}\u{2008}\u{2009}\u{200A}\u{2028}\u{2029}\u{202F}\u{205F}\u{3000}";

/// The limit on nesting is deeper than any JSON that serde_json parses, and shallow enough for a thread's stack.
const MAX_DEPTH: usize = 160;

/// A number that no integer or float of minijinja's would print with the same digits.
#[derive(Debug)]
pub(super) struct ExactNumber(String);

impl Object for ExactNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A value that prints as exactly these digits of a JSON number.
pub(super) fn number(digits: &str) -> Value {
    match (digits.parse::<i128>(), digits.parse::<f64>()) {
        (Ok(integer), _) if integer.to_string() == digits => integer.into(),
        (_, Ok(fraction)) if float(fraction) == digits => fraction.into(),
        _ => Value::from_object(ExactNumber(digits.into())),
    }
}

pub(super) fn invalid(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

/// Charges fuel for writing one value. A list that holds another many times is small, but long when written out.
pub(super) fn charge(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!("a value is nested more than {MAX_DEPTH} levels deep")));
    }
    state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)
}

/// Python's `str(value)`.
pub(super) fn to_text(state: &State, value: &Value) -> Result<String, Error> {
    if value.is_undefined() {
        return Ok(String::new());
    }
    let mut text = String::new();
    match value.as_str() {
        Some(string) => text += string,
        None => write_repr(&mut text, state, value, 0)?,
    }
    Ok(text)
}

fn write_repr(out: &mut String, state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    charge(state, value, depth)?;
    let (open, close) = match value.kind() {
        ValueKind::Map => ("{", "}"),
        ValueKind::Seq if value.is_tuple() => ("(", if value.len() == Some(1) { ",)" } else { ")" }),
        ValueKind::Seq | ValueKind::Iterable => ("[", "]"),
        kind => {
            *out += &match kind {
                ValueKind::String => quote(value.as_str().unwrap_or_default()),
                ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
                ValueKind::Undefined => "Undefined".into(),
                _ => value.to_string(),
            };
            return Ok(());
        }
    };
    *out += open;
    for (index, item) in value.try_iter()?.checked().enumerate() {
        let item = item?;
        *out += if index > 0 { ", " } else { "" };
        write_repr(out, state, &item, depth + 1)?;
        if value.kind() == ValueKind::Map {
            *out += ": ";
            write_repr(out, state, &value.get_item(&item)?, depth + 1)?;
        }
    }
    *out += close;
    Ok(())
}

/// Python's `repr(text)`.
fn quote(text: &str) -> String {
    static UNPRINTABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}--[ ]]").expect("the pattern is valid"));

    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut quoted = String::from(quote);
    for character in text.chars() {
        match character {
            '\\' | '\n' | '\r' | '\t' => quoted.extend(character.escape_default()),
            _ if character == quote => quoted.extend(['\\', quote]),
            ' '..='~' => quoted.push(character),
            _ if !UNPRINTABLE.is_match(&*character.encode_utf8(&mut [0; 4])) => quoted.push(character),
            ..='\u{FF}' => quoted += &format!("\\x{:02x}", u32::from(character)),
            ..='\u{FFFF}' => quoted += &format!("\\u{:04x}", u32::from(character)),
            _ => quoted += &format!("\\U{:08x}", u32::from(character)),
        }
    }
    quoted.push(quote);
    quoted
}

/// Python's `repr(number)`. Rust's `Debug` turns to exponents at the same sizes, but spells them differently.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e') {
        None => text,
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(magnitude) => format!("{digits}e-{magnitude:0>2}"),
            None => format!("{digits}e+{exponent:0>2}"),
        },
    }
}

/// Jinja's `trim` filter.
pub(super) fn trim(state: &State, value: &Value, characters: Option<&str>) -> Result<String, Error> {
    let characters = characters.unwrap_or(WHITE_SPACE);
    Ok(to_text(state, value)?.trim_matches(|character| characters.contains(character)).into())
}

/// The methods of Python's strings, lists and dictionaries.
pub(super) fn call_method(
    state: &mut State,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return unknown_method_callback(state, value, name, args) };
    Ok(match (name, args) {
        ("strip" | "lstrip" | "rstrip", []) => {
            unknown_method_callback(state, value, name, &[WHITE_SPACE.into()])?
        }
        ("split", []) => {
            text.split(|character| WHITE_SPACE.contains(character)).filter(|word| !word.is_empty()).collect()
        }
        ("rsplit", [_, ..]) => {
            let (separator, limit): (&str, Option<usize>) = from_args(args)?;
            let parts = text.rsplitn(limit.unwrap_or(usize::MAX).saturating_add(1), separator);
            Vec::from_iter(parts).into_iter().rev().collect()
        }
        ("removeprefix", _) => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        ("removesuffix", _) => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        _ => unknown_method_callback(state, value, name, args)?,
    })
}

pub(super) fn looped_over(value: Value) -> Result<Value, Error> {
    if value.is_none() { Err(invalid("it loops over none, perhaps for want of tools")) } else { Ok(value) }
}

pub(super) fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// Jinja's `sequence` test: anything that has a length and can be indexed.
pub(super) fn is_sequence(value: &Value) -> bool {
    value.is_undefined() || value.len().is_some()
}
