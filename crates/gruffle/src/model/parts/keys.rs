//! An architecture's hyperparameters, each checked as it is read.

use std::fmt::Display;

use gruffle_gguf::{FromValue, Metadata, Value};

use crate::error::{Error, Result};

/// The largest size that a key may state. It is far beyond any model's width or context, and a product of two cannot
/// overflow.
const MAX_SIZE: usize = 1 << 24;

/// Reads `key` as `ARCHITECTURE.key`.
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata, architecture: &'a str) -> Self {
        Self { metadata, architecture }
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.metadata.get(&self.name(key))?)
    }

    pub fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        Ok(self.metadata.require(&self.name(key))?)
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.check_size(key, self.require(key)?)
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.value(key).map(|_| self.size(key)).transpose()
    }

    /// A size that must divide `whole`, which the file calls `name`.
    pub fn divisor(&self, key: &str, name: &str, whole: usize) -> Result<usize> {
        let size = self.size(key)?;
        match whole.is_multiple_of(size) {
            true => Ok(size),
            false => Err(self.wrong(key, size, &format!("a divisor of the {name}, {whole}"))),
        }
    }

    /// A number that may be zero, as it is if the key is absent.
    pub fn count(&self, key: &str) -> Result<usize> {
        if self.is_set(key) { self.size(key) } else { Ok(0) }
    }

    /// A size that is either one for all layers, or an array with one for each.
    pub fn layer_size(&self, key: &str, layer: usize) -> Result<usize> {
        self.check_size(key, self.of_layer(key, layer)?)
    }

    /// Whether a per-layer size is not zero in this layer, which is how hybrids tell their layers apart.
    pub fn layer_has(&self, key: &str, layer: usize) -> Result<bool> {
        Ok(self.of_layer::<usize>(key, layer)? > 0)
    }

    pub fn of_layer<T: FromValue<'a>>(&self, key: &str, layer: usize) -> Result<T>
    where
        Vec<T>: FromValue<'a>,
    {
        let Some(value @ Value::Array(array)) = self.value(key) else {
            return self.require(key);
        };
        let layers = self.size("block_count")?;
        if array.len() != layers {
            return Err(self.wrong(key, value, &format!("as long as the block_count, {layers}")));
        }
        Ok(self.require::<Vec<T>>(key)?.swap_remove(layer))
    }

    pub fn positive(&self, key: &str) -> Result<f64> {
        let number: f32 = self.require(key)?;
        match number > 0.0 && number.is_finite() {
            true => Ok(number.into()),
            false => Err(self.wrong(key, number, "a positive number")),
        }
    }

    pub fn optional_positive(&self, key: &str) -> Result<Option<f64>> {
        self.value(key).map(|_| self.positive(key)).transpose()
    }

    /// A positive number, or `None` if the key is not [set](Self::is_set).
    pub fn positive_if_set(&self, key: &str) -> Result<Option<f64>> {
        self.is_set(key).then(|| self.positive(key)).transpose()
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    pub fn is_array(&self, key: &str) -> bool {
        matches!(self.value(key), Some(Value::Array(_)))
    }

    /// Whether a key is there and not zero, which converters write for "off".
    pub fn is_set(&self, key: &str) -> bool {
        !matches!(self.get(key), Ok(None | Some(0.0_f64)))
    }

    /// Fails if a key turns on a feature that the architecture's file does not build.
    pub fn refuse(&self, key: &str, feature: &str) -> Result<()> {
        match self.value(key).filter(|_| self.is_set(key)) {
            Some(value) => Err(self.unsupported(key, value, feature)),
            None => Ok(()),
        }
    }

    pub fn unsupported(&self, key: &str, value: impl Display, feature: &str) -> Error {
        Error::Unsupported(format!(
            "{feature} is not supported, and the model's {} is {value}",
            self.name(key)
        ))
    }

    pub fn wrong(&self, key: &str, value: impl Display, rule: &str) -> Error {
        Error::Model(format!("the model's {} is {value}, but must be {rule}", self.name(key)))
    }

    /// The number of tokens in the vocabulary.
    pub fn vocabulary(&self) -> Result<usize> {
        match self.metadata.value("tokenizer.ggml.tokens") {
            Some(Value::Array(tokens)) if !tokens.is_empty() => Ok(tokens.len()),
            _ => Err(Error::Model("the model has no vocabulary in tokenizer.ggml.tokens".into())),
        }
    }

    /// A layer's numbers of query heads and of KV heads, which are fewer with grouped-query attention (GQA).
    pub fn heads(&self, layer: usize) -> Result<(usize, usize)> {
        let heads = self.layer_size("attention.head_count", layer)?;
        let kv_key = "attention.head_count_kv";
        let kv_heads = self.value(kv_key).map_or(Ok(heads), |_| self.layer_size(kv_key, layer))?;
        match heads.is_multiple_of(kv_heads) {
            true => Ok((heads, kv_heads)),
            false => Err(self.wrong(kv_key, kv_heads, &format!("a divisor of the head_count, {heads}"))),
        }
    }

    /// The size of an attention head. The width divided by the heads is only the default, since many models state
    /// another.
    pub fn head_size(&self) -> Result<usize> {
        let size = match self.optional_size("attention.key_length")? {
            Some(size) => size,
            None => self.size("embedding_length")?.div_ceil(self.layer_size("attention.head_count", 0)?),
        };
        match self.optional_size("attention.value_length")? {
            Some(other) if other != size => {
                Err(self.unsupported("attention.value_length", other, "a value size other than the key size"))
            }
            _ => Ok(size),
        }
    }

    fn check_size(&self, key: &str, size: usize) -> Result<usize> {
        match (1..=MAX_SIZE).contains(&size) {
            true => Ok(size),
            false => Err(self.wrong(key, size, &format!("from 1 to {MAX_SIZE}"))),
        }
    }

    fn value(&self, key: &str) -> Option<&'a Value> {
        self.metadata.value(&self.name(key))
    }

    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}
