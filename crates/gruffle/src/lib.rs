//! Runs quantized language models (GGUF files) on GPUs and CPUs.

mod device;
mod error;

pub use device::Device;
pub use error::{Error, Result};
