//! Reads and writes GGUF model files.
//!
//! [`Gguf::open`] maps a file of version 2 or 3, with its other shards, and checks its structure within
//! stated [`limits`]. Tensor data is not copied. [`write()`] and [`Writer`] produce version 3.
//!
//! ```
//! use gruffle_gguf::{Gguf, Metadata, Tensor, TensorType};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("model.gguf");
//! let mut metadata = Metadata::new();
//! metadata.insert("llama.block_count", 32_u32);
//! let gain = Tensor::new("output_norm.weight", &[1], TensorType::F32, 1.5_f32.to_le_bytes().to_vec());
//! gruffle_gguf::write(std::fs::File::create(&path)?, &metadata, &[gain])?;
//!
//! let file = Gguf::open(&path)?;
//! assert_eq!(file.metadata().require::<usize>("llama.block_count")?, 32);
//! assert_eq!(file.metadata().get::<&str>("general.name")?, None);
//! assert_eq!(file.tensors()[0].shape, [1]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod file;
mod header;
pub mod limits;
mod mapping;
mod metadata;
mod recognize;
mod shard;
#[cfg(unix)]
mod sigbus;
mod tensor;
mod value;
mod writer;

pub use error::{Error, Result};
pub use file::Gguf;
pub use mapping::check_unchanged;
#[doc(hidden)]
pub use mapping::release_pages;
pub use metadata::{FromValue, Metadata};
#[doc(hidden)]
pub use recognize::map_file;
pub use tensor::{Tensor, TensorType};
pub use value::{Array, Strings, Value};
pub use writer::{Writer, write};
