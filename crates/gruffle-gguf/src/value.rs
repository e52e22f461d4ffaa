//! The values that metadata holds, each in the type that the file gives it.

use std::fmt;

/// A list of byte strings in one allocation, so that a large vocabulary is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Strings {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Strings {
    /// The number of strings.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether the list holds no strings.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The strings in order. GGUF asks for UTF-8, but not every file keeps to that.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.at(index))
    }

    fn at(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.bytes[start..self.ends[index]]
    }
}

impl<S: AsRef<[u8]>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(items: I) -> Self {
        let mut strings = Self::default();
        for item in items {
            strings.bytes.extend_from_slice(item.as_ref());
            strings.ends.push(strings.bytes.len());
        }
        strings
    }
}

/// A value or an array's item, with every number widened to one integer or float type.
#[derive(Clone, Copy)]
pub enum Item<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    String(&'a [u8]),
    Array(&'a Array),
}

pub(crate) const BOOL_ID: u32 = 7;
pub(crate) const STRING_ID: u32 = 8;
pub(crate) const ARRAY_ID: u32 = 9;

/// Calls a macro with each number type: its variant, Rust type, id in a file and kind of [`Item`].
macro_rules! number_types {
    ($callback:ident) => {
        $callback! {
            U8 u8 = 0 Integer, I8 i8 = 1 Integer, U16 u16 = 2 Integer, I16 i16 = 3 Integer,
            U32 u32 = 4 Integer, I32 i32 = 5 Integer, U64 u64 = 10 Integer, I64 i64 = 11 Integer,
            F32 f32 = 6 Float, F64 f64 = 12 Float,
        }
    };
}
pub(crate) use number_types;

macro_rules! define_values {
    ($($variant:ident $number:ident = $id:literal $item:ident,)*) => {
        /// What a metadata key holds. [`Metadata::get`](crate::Metadata::get) converts it to a Rust type.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("One `", stringify!($number), "`.")] $variant($number),)*
            /// True or false.
            Bool(bool),
            /// Text. GGUF asks for UTF-8, but not every file keeps to that.
            String(Vec<u8>),
            /// Items of one type.
            Array(Array),
        }

        /// Items of one type.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Array {
            $(#[doc = concat!("Items of `", stringify!($number), "`.")] $variant(Vec<$number>),)*
            /// Truth values.
            Bool(Vec<bool>),
            /// Texts.
            String(Strings),
            /// Arrays, each with its own type.
            Array(Vec<Array>),
        }

        impl Value {
            pub(crate) fn item(&self) -> Item<'_> {
                match self {
                    $(Self::$variant(number) => Item::$item((*number).into()),)*
                    Self::Bool(flag) => Item::Bool(*flag),
                    Self::String(text) => Item::String(text),
                    Self::Array(array) => Item::Array(array),
                }
            }
        }

        impl Array {
            /// The number of items.
            pub fn len(&self) -> usize {
                match self {
                    $(Self::$variant(items) => items.len(),)*
                    Self::Bool(items) => items.len(),
                    Self::String(items) => items.len(),
                    Self::Array(items) => items.len(),
                }
            }

            pub(crate) fn items(&self) -> impl Iterator<Item = Item<'_>> {
                (0..self.len()).map(move |index| match self {
                    $(Self::$variant(items) => Item::$item(items[index].into()),)*
                    Self::Bool(items) => Item::Bool(items[index]),
                    Self::String(items) => Item::String(items.at(index)),
                    Self::Array(items) => Item::Array(&items[index]),
                })
            }
        }

        conversions! { $($variant $number,)* Bool bool, }
    };
}

macro_rules! conversions {
    ($($variant:ident $plain:ident,)*) => {$(
        impl From<$plain> for Value {
            fn from(value: $plain) -> Self {
                Self::$variant(value)
            }
        }

        impl From<Vec<$plain>> for Value {
            fn from(items: Vec<$plain>) -> Self {
                Self::Array(Array::$variant(items))
            }
        }
    )*};
}

number_types!(define_values);

impl Array {
    /// Whether there are no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text.into())
    }
}

impl From<Strings> for Value {
    fn from(items: Strings) -> Self {
        Self::Array(Array::String(items))
    }
}

impl From<Vec<&str>> for Value {
    fn from(items: Vec<&str>) -> Self {
        Strings::from_iter(items).into()
    }
}

impl From<Vec<String>> for Value {
    fn from(items: Vec<String>) -> Self {
        Strings::from_iter(items).into()
    }
}

/// Shows a value on one short line, with long texts and arrays abridged.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.item().fmt(f)
    }
}

impl fmt::Display for Item<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_BYTES: usize = 60;
        const SHOWN_ITEMS: usize = 4;
        match *self {
            Item::Integer(number) => write!(f, "{number}"),
            // Widening an f32 adds digits that the file does not hold.
            Item::Float(number) if f64::from(number as f32) == number => write!(f, "{:?}", number as f32),
            Item::Float(number) => write!(f, "{number:?}"),
            Item::Bool(flag) => write!(f, "{flag}"),
            Item::String(text) if text.len() <= SHOWN_BYTES => {
                write!(f, "{:?}", String::from_utf8_lossy(text))
            }
            Item::String(text) => {
                write!(f, "{}... ({} bytes)", Item::String(&text[..SHOWN_BYTES]), text.len())
            }
            Item::Array(array) => {
                let shown: Vec<_> = array.items().take(SHOWN_ITEMS).map(|item| item.to_string()).collect();
                match array.len() {
                    ..=SHOWN_ITEMS => write!(f, "[{}]", shown.join(", ")),
                    count => write!(f, "[{}, ...] ({count} items)", shown.join(", ")),
                }
            }
        }
    }
}
