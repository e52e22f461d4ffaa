//! Constrained decoding through llguidance: schemas and grammars to token masks.

mod answer_format;
mod compiler;
mod gbnf;
mod lark;
mod matcher;
#[cfg(test)]
mod tests;

pub use answer_format::AnswerFormat;
pub(crate) use answer_format::check_schema;
pub use compiler::GrammarCompiler;
pub(crate) use compiler::MAX_SOURCE_BYTES;
pub(crate) use lark::{json_expression, literal};
pub use matcher::Grammar;
