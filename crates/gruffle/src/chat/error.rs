//! Helpers for failing with a [`ChatError`].

pub use crate::error::ChatError;

pub(super) type Result<T> = std::result::Result<T, ChatError>;

/// Fails with [`ChatError::Inconsistent`] unless `condition` holds.
pub(super) fn ensure(condition: bool, fault: impl Into<String>) -> Result<()> {
    if condition { Ok(()) } else { Err(ChatError::Inconsistent(fault.into())) }
}
