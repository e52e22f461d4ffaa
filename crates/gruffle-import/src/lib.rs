//! Gets models into GGUF files: from Hugging Face, from safetensors checkpoints, and from other GGUF files.
//!
//! This crate is internal. Use it through `gruffle::hub` and `gruffle::convert`.

pub mod convert;
pub mod hub;
