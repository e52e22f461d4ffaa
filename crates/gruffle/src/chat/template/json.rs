//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, State, Value};

use super::python::{self, ExactNumber, invalid};

/// `tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False)`.
pub(super) fn to_json(state: &State, value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let (positional, named): (&[Value], Kwargs) = from_args(&args)?;
    let argument = |index: usize, name| -> Result<_, Error> {
        Ok(named
            .get::<Option<Value>>(name)?
            .or(positional.get(index).cloned())
            .filter(|value| !value.is_none()))
    };
    let ensure_ascii = argument(0, "ensure_ascii")?.is_some_and(|value| value.is_true());
    let indent = argument(1, "indent")?.map(|value| indentation(state, value)).transpose()?;
    let (comma, colon) = match argument(2, "separators")? {
        Some(pair) if pair.len() == Some(2) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        Some(_) => return Err(invalid("tojson's separators must be a pair of strings")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let sort_keys = argument(3, "sort_keys")?.is_some_and(|value| value.is_true());
    named.assert_all_used()?;

    let mut writer = Writer { state, ensure_ascii, sort_keys, indent, comma, colon, out: String::new() };
    writer.value(value, 0)?;
    Ok(writer.out)
}

/// One level of indentation, given as itself or as a count of spaces.
fn indentation(state: &State, value: Value) -> Result<String, Error> {
    if let Some(text) = value.as_str() {
        return Ok(text.into());
    }
    let spaces = usize::try_from(i64::try_from(value)?).unwrap_or(0);
    state.consume_fuel(spaces as u64)?;
    Ok(" ".repeat(spaces))
}

struct Writer<'a> {
    state: &'a State<'a, 'a>,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    out: String,
}

impl Writer<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        python::charge(self.state, value, depth)?;
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => self.container(value, depth)?,
            _ => self.out += &scalar(value)?,
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items = value.try_iter()?.checked().collect::<Result<Vec<_>, _>>()?;
        if is_map && self.sort_keys {
            items.sort();
        }
        self.out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            self.out += if index > 0 { &self.comma } else { "" };
            self.new_line(depth + 1)?;
            if is_map {
                let key = if item.as_str().is_some() { item.clone() } else { scalar(item)?.into() };
                self.value(&key, depth + 1)?;
                self.out += &self.colon;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let layout =
            self.comma.len() + self.colon.len() + self.indent.as_ref().map_or(0, String::len) * depth;
        self.state.consume_fuel(layout as u64 / 64)?;
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out += &indent.repeat(depth);
        }
        Ok(())
    }

    fn string(&mut self, text: &str) {
        // serde_json escapes what Python does without `ensure_ascii`, and in the same way.
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                let units = character.encode_utf16(&mut [0; 2]).to_vec();
                self.out.extend(units.iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.out.push(character);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        _ if value.downcast_object_ref::<ExactNumber>().is_some() => value.to_string(),
        ValueKind::None => "null".into(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number if value.is_integer() => value.to_string(),
        ValueKind::Number => {
            python::float(f64::try_from(value.clone())?).replace("inf", "Infinity").replace("nan", "NaN")
        }
        kind => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
    })
}
