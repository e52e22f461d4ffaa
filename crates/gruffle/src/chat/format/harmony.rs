//! gpt-oss's harmony format: a turn is a series of messages, each with a header that names its channel or recipient.

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const RECIPIENT: &str = "to=functions.";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";

/// The header of reasoning.
pub const ANALYSIS: &str = "<|channel|>analysis<|message|>";
/// The header of text that announces a call.
pub const COMMENTARY: &str = "<|channel|>commentary<|message|>";
/// The header of the answer.
pub const FINAL: &str = "<|channel|>final<|message|>";
/// What ends one of the assistant's messages and leads to the header of its next.
pub const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";
