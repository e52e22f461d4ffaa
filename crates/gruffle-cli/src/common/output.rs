//! Results on stdout.
//!
//! Subcommands print with `writeln!(terminal::stdout(), ..)?`, since `println!` panics when the reader has left.

use std::io::{self, Write};

use anyhow::{Error, Result};
use serde::Serialize;

use super::terminal;

/// The value of `-o`.
#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    #[value(alias = "md")]
    Text,
    Json,
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(terminal::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

/// Whether an error is a broken pipe on stdout. Every other write adds a context to its error, and so differs.
pub fn is_closed_pipe(error: &Error) -> bool {
    let outermost = error.chain().next().and_then(|error| error.downcast_ref::<io::Error>());
    outermost.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Joins an error and its causes on one line, without the causes that it already quotes.
pub fn sentence(error: &Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |line, cause| match line.contains(&cause) {
        true => line,
        false => format!("{line}: {cause}"),
    })
}
