//! The ways in which fetching a model fails.

use crate::convert::ConvertError;

/// A failure, whose text is one sentence that names the cause. Each becomes the `gruffle::Error` of the same name.
#[derive(Debug, thiserror::Error)]
pub enum HubError {
    /// A name or a setting makes no sense, or the repository lacks what was asked for.
    #[error("{0}")]
    Invalid(String),
    /// The repository does not hold a whole and consistent model.
    #[error("{0}")]
    Model(String),
    /// The model could not be fetched, and is not cached.
    #[error("{0}")]
    Download(String),
    /// The model cannot be converted.
    #[error(transparent)]
    Convert(#[from] ConvertError),
}

pub type Result<T, E = HubError> = std::result::Result<T, E>;
