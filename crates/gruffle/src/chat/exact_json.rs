//! JSON whose numbers keep their digits, for the arguments of tool calls.
//!
//! `serde_json::Value` rounds a number to 64 bits. Its `arbitrary_precision` feature would not, but it changes
//! how every crate in a program reads numbers.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error as _, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Error, Value as Json};

/// serde_json's own limit on nesting, which it does not apply within a raw value.
const MAX_DEPTH: usize = 128;

/// A JSON value that displays as compact JSON.
#[derive(Clone, Debug, PartialEq)]
pub enum ExactJson {
    Null,
    Bool(bool),
    Number(String),
    String(String),
    Array(Vec<Self>),
    Object(Vec<(String, Self)>),
}

impl ExactJson {
    pub fn parse(text: &str) -> Result<Self, Error> {
        Self::from_raw(serde_json::from_str(text)?, 0)
    }

    fn from_raw(raw: &RawValue, depth: usize) -> Result<Self, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::custom(format!("it is nested more than {MAX_DEPTH} levels deep")));
        }
        let text = raw.get();
        Ok(match text.as_bytes()[0] {
            b'n' => Self::Null,
            b't' | b'f' => Self::Bool(text == "true"),
            b'"' => Self::String(serde_json::from_str(text)?),
            b'[' => {
                let items = serde_json::from_str::<Vec<&RawValue>>(text)?.into_iter();
                Self::Array(items.map(|item| Self::from_raw(item, depth + 1)).collect::<Result<_, _>>()?)
            }
            b'{' => {
                let members = serde_json::from_str::<RawMembers>(text)?.0.into_iter();
                let member = |(key, value)| Ok((key, Self::from_raw(value, depth + 1)?));
                Self::Object(members.map(member).collect::<Result<_, Error>>()?)
            }
            _ => Self::Number(text.into()),
        })
    }

    /// An object's members in their order. Any other value has none.
    pub fn members(&self) -> &[(String, Self)] {
        if let Self::Object(members) = self { members } else { &[] }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.members().iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// The value's `type` in a JSON schema.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "boolean",
            Self::Number(_) => "number",
            Self::String(_) => "string",
            Self::Array(_) => "array",
            Self::Object(_) => "object",
        }
    }

    /// Passes each string and each key through `change`.
    pub fn map_strings(self, change: &dyn Fn(&str) -> String) -> Self {
        match self {
            Self::String(text) => Self::String(change(&text)),
            Self::Array(items) => {
                Self::Array(items.into_iter().map(|item| item.map_strings(change)).collect())
            }
            Self::Object(members) => {
                let member = |(key, value): (String, Self)| (change(&key), value.map_strings(change));
                Self::Object(members.into_iter().map(member).collect())
            }
            scalar => scalar,
        }
    }
}

impl fmt::Display for ExactJson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |index| if index > 0 { "," } else { "" };
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Number(digits) => f.write_str(digits),
            Self::String(text) => write!(f, "{}", Json::from(text.as_str())),
            Self::Array(items) => {
                f.write_str("[")?;
                for (index, item) in items.iter().enumerate() {
                    write!(f, "{}{item}", comma(index))?;
                }
                f.write_str("]")
            }
            Self::Object(members) => {
                f.write_str("{")?;
                for (index, (key, value)) in members.iter().enumerate() {
                    write!(f, "{}{}:{value}", comma(index), Json::from(key.as_str()))?;
                }
                f.write_str("}")
            }
        }
    }
}

/// An object's members in their order, with their values unparsed.
struct RawMembers<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Deserialize<'a> for RawMembers<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for RawMembers<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
