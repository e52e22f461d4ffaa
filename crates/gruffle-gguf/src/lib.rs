//! Reads and writes GGUF model files.

mod tensor;

pub use tensor::{Tensor, TensorType};
