//! Runs quantized language models (GGUF files) on GPUs and CPUs.
//!
//! A [`Model`] is a checked file. An [`Engine`] puts it on a device as its [`Options`] say, and turns each
//! [`Request`] into a stream of [`Update`]s.
//!
//! ```no_run
//! use gruffle::{Engine, Message, Model, Options, Request};
//!
//! let model = Model::from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let mut engine = Engine::new(&model, Options::default())?;
//! for update in engine.generate(Request::chat([Message::user("Why is the sky blue?")]))? {
//!     print!("{}", update?.text);
//! }
//! # Ok::<(), gruffle::Error>(())
//! ```
//!
//! The library prints nothing: it logs through [`tracing`].

mod chat;
pub mod convert;
mod engine;
mod error;
pub mod gpu;
mod grammar;
pub mod hub;
mod model;
mod options;
mod placement;
mod scheduler;
mod tokenizer;
#[doc(hidden)]
pub mod unstable;

pub use chat::{Chat, ChatError, ChatFormat, ChatTemplate, Ending, Message, Part, PreparedChat, Role};
pub use chat::{Tool, ToolCall, ToolChoice};
pub use engine::{Engine, Finish, FinishReason, Reply, Request, Update};
pub use error::{Error, Result};
pub use grammar::{AnswerFormat, Grammar, GrammarCompiler};
pub use model::Model;
pub use options::{CacheType, Device, Options, Sampling, Tier};
pub use placement::{DevicePlan, MemoryPlan};
pub use scheduler::{Logprobs, Occupancy, RequestId};
pub use tokenizer::{Decoder, EncodeOptions, Tokenizer, TokenizerError};
