//! Runs quantized language models (GGUF files) on GPUs and CPUs.

mod chat;
pub mod convert;
mod device;
mod error;
pub mod hub;
mod tokenizer;

pub use chat::{ChatError, ChatTemplate, Message, Role};
pub use device::Device;
pub use error::{Error, Result};
pub use tokenizer::{Decoder, EncodeOptions, Tokenizer, TokenizerError};
