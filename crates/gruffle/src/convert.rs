//! Makes GGUF files: from a safetensors folder as transformers saves it, or from another GGUF file.
//!
//! ```no_run
//! use gruffle::convert::{Mix, convert};
//!
//! convert("SmolLM2-135M-Instruct", "smol.gguf", Mix::Q4_K_M, |done, total| eprintln!("{done} of {total}"))?;
//! # Ok::<(), gruffle::convert::ConvertError>(())
//! ```

pub use gruffle_import::convert::{ConvertError, Mix, Options, convert};
