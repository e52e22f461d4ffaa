//! The grammar of a reply, in llguidance's Lark: any reasoning, then tool calls or an answer of the format asked for.

mod arguments;
mod keywords;
mod lark;
mod members;
#[cfg(test)]
mod tests;
mod turn;
mod values;
#[cfg(test)]
mod walks;
mod xml;

pub use arguments::fits;
pub use turn::{needs_grammar, reply_grammar};
