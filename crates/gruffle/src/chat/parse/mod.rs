//! Sorts a model's text into reasoning, text and tool calls as it streams, however it is cut into tokens.

mod cursor;
mod group;
mod parser;
mod prose;
mod signs;
mod stray;
#[cfg(test)]
mod tests;
mod value;
mod xml;

pub use parser::{Parser, Piece};
pub use stray::Vet;
