//! Why a file cannot be read.

use std::io;
use std::path::{Path, PathBuf};

/// A fault in a file or in its metadata. It prints as one sentence that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system could not open or map a file.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
    /// A file is incomplete, damaged, unsupported or of another kind.
    #[error("{} {fault}", path.display())]
    #[non_exhaustive]
    File {
        /// The file, which may be a later shard.
        path: PathBuf,
        /// The rest of a sentence that starts with the path.
        fault: String,
    },
    /// A required key is absent.
    #[error("the model's metadata lacks the key {0}")]
    MissingKey(String),
    /// A key's value is not of the type asked for.
    #[error("the model's metadata key {key} should be {expected}, but is {found}")]
    #[non_exhaustive]
    WrongType {
        /// The key.
        key: String,
        /// The type that was asked for, in words.
        expected: String,
        /// The value that the file holds, abridged.
        found: String,
    },
}

/// A result whose error is this crate's.
pub type Result<T> = std::result::Result<T, Error>;

/// What is wrong with a file's bytes, before the path is known.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("is {0}")]
    Mistaken(String),
    #[error("is incomplete: {0}; download or copy it again")]
    Incomplete(String),
    #[error("is damaged: {0}")]
    Damaged(String),
    #[error("is not supported: {0}")]
    Unsupported(String),
    #[error("was changed while it was being read: open it again once it has been written whole")]
    Changed,
    #[error("could not be read to its end: check the disk or the connection to it")]
    Unreadable,
}

impl Fault {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error::File { path: path.to_owned(), fault: self.to_string() }
    }
}
