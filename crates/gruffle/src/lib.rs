//! Runs quantized language models (GGUF files) on GPUs and CPUs.

mod chat;
pub mod convert;
mod device;
mod engine;
mod error;
pub mod hub;
mod model;
mod models;
mod sampling;
mod scheduler;
mod tokenizer;

pub use chat::{ChatError, ChatTemplate, Message, Role};
pub use device::Device;
pub use engine::{Engine, Finish, FinishReason, Options, Reply, Request, Update};
pub use error::{Error, Result};
pub use model::Model;
pub use sampling::Sampling;
pub use scheduler::RequestId;
pub use tokenizer::{Decoder, EncodeOptions, Tokenizer, TokenizerError};
