//! A file's keys and values, with typed access.

use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::value::{Item, Value};

/// Keys and values, in the order of the file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(IndexMap<String, Value>);

impl Metadata {
    /// Metadata with no keys.
    pub fn new() -> Self {
        Self::default()
    }

    /// A key's value as a `T`, or `None` if the key is absent. A value that is no `T` is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let wrong_type =
            || Error::WrongType { key: key.to_owned(), expected: T::description(), found: value.to_string() };
        T::from_item(value.item()).ok_or_else(wrong_type).map(Some)
    }

    /// A key's value as a `T`. Unlike with [`get`](Self::get), an absent key is an error.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::MissingKey(key.to_owned()))
    }

    /// A key's value as the file holds it.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Sets a key and returns its former value. A new key goes last; an old one keeps its place.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    /// Removes a key and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.shift_remove(key)
    }

    /// Iterates over the keys and their values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }
}

/// A type that [`Metadata::get`] can return.
///
/// | Type | Accepts |
/// |---|---|
/// | `u8`, `u16`, `u32`, `u64`, `usize`, `i8`, `i16`, `i32`, `i64` | An integer of any width, if it fits |
/// | `f32`, `f64` | Any number |
/// | `bool` | A truth value |
/// | `&str` | A string that is valid UTF-8 |
/// | `&[u8]` | Any string |
/// | `Vec<T>` | An array whose every item `T` accepts |
pub trait FromValue<'a>: Sealed<'a> {}

impl<'a, T: Sealed<'a>> FromValue<'a> for T {}

pub trait Sealed<'a>: Sized {
    fn description() -> String;
    fn from_item(item: Item<'a>) -> Option<Self>;
}

macro_rules! accept {
    ($target:ty, $description:expr, { $($pattern:pat => $result:expr),+ }) => {
        impl<'a> Sealed<'a> for $target {
            fn description() -> String {
                $description.into()
            }

            fn from_item(item: Item<'a>) -> Option<Self> {
                match item {
                    $($pattern => $result,)+
                    _ => None,
                }
            }
        }
    };
}

macro_rules! accept_integers {
    ($($integer:ty),+) => {$(
        accept!($integer, format!("an integer from {} to {}", Self::MIN, Self::MAX), {
            Item::Integer(number) => number.try_into().ok()
        });
    )+};
}

accept_integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64);
accept!(f32, "a number", { Item::Float(x) => Some(x as f32), Item::Integer(n) => Some(n as f32) });
accept!(f64, "a number", { Item::Float(x) => Some(x), Item::Integer(n) => Some(n as f64) });
accept!(bool, "true or false", { Item::Bool(flag) => Some(flag) });
accept!(&'a str, "a string of UTF-8", { Item::String(text) => str::from_utf8(text).ok() });
accept!(&'a [u8], "a string", { Item::String(text) => Some(text) });

impl<'a, T: Sealed<'a>> Sealed<'a> for Vec<T> {
    fn description() -> String {
        format!("an array with each item {}", T::description())
    }

    fn from_item(item: Item<'a>) -> Option<Self> {
        let Item::Array(array) = item else { return None };
        array.items().map(T::from_item).collect()
    }
}
