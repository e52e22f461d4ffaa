//! The settings of a conversion.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::mix::Mix;

/// How to [`convert`](super::convert). A bare [`Mix`] stands for the defaults.
#[derive(Clone, Debug)]
pub struct Options {
    pub(super) mix: Mix,
    pub(super) pure: bool,
    pub(super) overwrite: bool,
    pub(super) name: Option<String>,
    pub(super) cancelled: Arc<AtomicBool>,
}

impl Options {
    /// Converts to `mix`, and refuses to replace a file.
    pub fn new(mix: Mix) -> Self {
        Self { mix, pure: false, overwrite: false, name: None, cancelled: Arc::default() }
    }

    /// Whether every matrix takes the mix's main type, with no more bits for the sensitive ones.
    #[must_use]
    pub fn pure(self, pure: bool) -> Self {
        Self { pure, ..self }
    }

    /// Whether to replace the output if it exists.
    #[must_use]
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// The model's name in the metadata. By default a file keeps its own, and a folder gives its.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// A flag that any thread may set to end the conversion with [`Cancelled`](super::ConvertError::Cancelled).
    #[must_use]
    pub fn cancel_flag(self, cancelled: Arc<AtomicBool>) -> Self {
        Self { cancelled, ..self }
    }
}

impl From<Mix> for Options {
    fn from(mix: Mix) -> Self {
        Self::new(mix)
    }
}
