//! The ways in which loading or applying a chat template fails.

use std::path::PathBuf;

use crate::tokenizer::TokenizerError;

/// A chat template's failure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ChatError {
    /// The template's file cannot be read as UTF-8 text.
    #[error("cannot read the chat template {}: {reason}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// Why not.
        reason: std::io::Error,
    },
    /// The text is not a Jinja template.
    #[error("the chat template is invalid: {0}")]
    Invalid(String),
    /// The template called `raise_exception`, as many do for roles that they lack or that are out of order.
    #[error("the chat template refuses these messages: {0}")]
    Refused(String),
    /// The template failed while it ran.
    #[error("the chat template failed: {0}")]
    Failed(String),
    /// The template ran past the limit on its work.
    #[error("the chat template does too much work on these messages, and was stopped")]
    TooMuchWork,
    /// The rendered chat cannot be turned into tokens.
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
}

pub(super) type Result<T> = std::result::Result<T, ChatError>;
