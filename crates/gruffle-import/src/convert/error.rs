//! The ways in which a conversion fails.

use std::io;
use std::path::PathBuf;

/// A conversion's failure, whose text is one sentence that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConvertError {
    /// A file of the source cannot be read.
    #[error(transparent)]
    File(#[from] gruffle_gguf::Error),
    /// The source is not a whole and consistent model.
    #[error("{0}")]
    Source(String),
    /// The source or the mix is of a kind that gruffle lacks.
    #[error("{0}")]
    Unsupported(String),
    /// The output exists, and was not to be replaced.
    #[error("{} already exists", .0.display())]
    Exists(PathBuf),
    /// The [flag](super::Options::cancel_flag) was set.
    #[error("the conversion was cancelled, and nothing was written")]
    Cancelled,
    /// The output cannot be written.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Write {
        /// The output.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

pub(super) type Result<T> = std::result::Result<T, ConvertError>;
