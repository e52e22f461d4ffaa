//! The quantized matmul and the selective [`Scan`] by themselves, for programs that have their own device buffers and streams.
//!
//! ```no_run
//! use gruffle::gpu::{Gpu, TensorType, Weights};
//!
//! # let (blocks, input, output, stream) = (Vec::new(), 0, 0, std::ptr::null_mut());
//! let weights = Weights::new(TensorType::Q4_K, 14336, 4096, blocks)?;
//! let mut matmul = Gpu::open(0)?.matmul(&weights, 512)?;
//! // SAFETY: `input` holds 512 x 4096 floats on the device, and `output` has room for 512 x 14336.
//! unsafe { matmul.launch(input, output, 512, stream)? };
//! # Ok::<(), gruffle::Error>(())
//! ```
//!
//! `examples/matmul.rs` and `examples/scan.rs` are whole programs. With `default-features = false`, the crate holds
//! this module alone.

mod device;
mod matmul;
mod scan;

pub use device::Gpu;
pub use gruffle_gguf::TensorType;
pub use gruffle_gpu::standalone::HalfType;
pub use matmul::{Matmul, Weights};
pub use scan::{Scan, ScanBuffers, ScanShape, ScanWeights};
