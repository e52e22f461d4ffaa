//! What the KV cache holds.

/// How cached keys or values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CacheType {
    /// Each element is rounded to f16.
    #[default]
    F16,
    /// Each 32 elements are signed bytes with an f16 scale.
    Q8_0,
}

/// The types of a layer's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheTypes {
    /// Of the keys.
    pub keys: CacheType,
    /// Of the values.
    pub values: CacheType,
}

impl CacheTypes {
    /// The default.
    pub const F16: Self = Self { keys: CacheType::F16, values: CacheType::F16 };
    /// The smallest.
    pub const Q8_0: Self = Self { keys: CacheType::Q8_0, values: CacheType::Q8_0 };

    /// Why heads of this size cannot be cached so, if they cannot.
    pub fn check(self, _head_size: usize) -> crate::Result<()> {
        match self == Self::F16 {
            true => Ok(()),
            false => Err(crate::Error::Unsupported("a q8_0 KV cache is not supported".into())),
        }
    }
}
