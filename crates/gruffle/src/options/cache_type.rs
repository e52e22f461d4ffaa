//! How the KV cache is stored.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// How the KV cache holds keys or values: see [`Options::cache_types`](crate::Options::cache_types).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheType {
    /// 16-bit floats.
    #[default]
    F16,
    /// Bytes with a scale for every 32, which take 53% of the memory. Heads must have a multiple of 32 elements.
    Q8_0,
}

impl CacheType {
    const ALL: [Self; 2] = [Self::F16, Self::Q8_0];

    pub(crate) fn internal(self) -> gruffle_core::CacheType {
        match self {
            Self::F16 => gruffle_core::CacheType::F16,
            Self::Q8_0 => gruffle_core::CacheType::Q8_0,
        }
    }
}

impl FromStr for CacheType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(text.trim()));
        known
            .ok_or_else(|| Error::Unsupported(format!("a {text} KV cache is not supported: use f16 or q8_0")))
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
        })
    }
}
