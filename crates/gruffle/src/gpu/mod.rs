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
//! `examples/matmul.rs` and `examples/scan.rs` are whole programs.

mod scan;

use std::ffi::c_void;
use std::fmt;

use gruffle_core::{Backend, Tensor, formats};
pub use gruffle_gguf::TensorType;

use crate::{Error, Result};
pub use scan::{Scan, ScanBuffers, ScanShape, ScanWeights};

/// A matrix in host memory, in the layout of a GGUF file: rows of whole blocks, one after another.
#[derive(Clone, Debug)]
pub struct Weights(Tensor);

impl Weights {
    /// Takes blocks as they are.
    pub fn new(format: TensorType, rows: usize, columns: usize, blocks: impl Into<Vec<u8>>) -> Result<Self> {
        let (blocks, bytes) = (blocks.into(), bytes(format, rows, columns)?);
        if blocks.len() != bytes {
            let given = blocks.len();
            return Err(Error::Invalid(format!(
                "{rows} x {columns} of {format} take {bytes} bytes, not {given}"
            )));
        }
        Ok(Self(Tensor::new("weights", &[columns, rows], format, blocks)))
    }

    /// Quantizes rows of floats, on the calling thread.
    pub fn quantize(format: TensorType, rows: usize, columns: usize, values: &[f32]) -> Result<Self> {
        let bytes = bytes(format, rows, columns)?;
        if values.len() != rows * columns {
            return Err(Error::Invalid(format!("{} values are not {rows} x {columns}", values.len())));
        }
        let mut blocks = vec![0; bytes];
        formats::quantize(format, values, &mut blocks)
            .map_err(|why| Error::Invalid(format!("the matrix cannot be quantized: {why}")))?;
        Self::new(format, rows, columns, blocks)
    }
}

fn bytes(format: TensorType, rows: usize, columns: usize) -> Result<usize> {
    const LARGEST_SIDE: usize = 1 << 30;
    if !formats::SUPPORTED.contains(&format) {
        return Err(Error::Unsupported(format!("the format {format} is not supported")));
    }
    if ![rows, columns].iter().all(|side| (1..=LARGEST_SIDE).contains(side)) {
        return Err(Error::Invalid(format!(
            "a matrix has 1 to 2^30 rows and columns, not {rows} x {columns}"
        )));
    }
    let block = format.block_weights();
    let ragged =
        || Error::Invalid(format!("rows of {columns} are not whole blocks of {format}, which hold {block}"));
    format.bytes(&[columns, rows]).ok_or_else(ragged)
}

/// An NVIDIA GPU, through its primary context: the one that the CUDA runtime and most libraries use.
#[derive(Clone)]
pub struct Gpu(gruffle_gpu::Gpu);

impl Gpu {
    /// Opens `cuda:ordinal`, and finds or installs NVRTC.
    pub fn open(ordinal: usize) -> Result<Self> {
        Ok(Self(gruffle_gpu::Gpu::open(ordinal)?))
    }

    /// Uploads and repacks the weights, compiles for calls of up to `most_tokens`, and allocates for those.
    ///
    /// The columns must be a multiple of 4. Weights that hold NaN or infinity are an error.
    pub fn matmul(&self, weights: &Weights, most_tokens: usize) -> Result<Matmul> {
        Ok(Matmul(gruffle_gpu::standalone::Matmul::new(&self.0, &weights.0, most_tokens)?))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.describe())
    }
}

/// A matrix on a GPU, ready to multiply.
pub struct Matmul(gruffle_gpu::standalone::Matmul);

impl Matmul {
    /// Queues `output[token][row] = weights[row] . input[token]` on a stream, and returns at once.
    ///
    /// `input` is `tokens` x columns and `output` is `tokens` x rows: dense f32, at device addresses that are
    /// aligned to 16 bytes. The call allocates nothing and never waits, so a CUDA graph can capture it. The
    /// normalised squared error is below 1e-6, and the same call gives the same bits.
    ///
    /// # Safety
    /// - `stream` is a `CUstream` of the device's primary context, or null for the default stream.
    /// - Both buffers are that large, do not overlap, and stay valid until the work is done, as does `self`.
    /// - No earlier call of this matmul is still running on another stream: they share scratch memory.
    pub unsafe fn launch(
        &mut self,
        input: u64,
        output: u64,
        tokens: usize,
        stream: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the caller's promises.
        Ok(unsafe { self.0.launch(input, output, tokens, stream) }?)
    }

    /// Bytes allocated on the device, for the weights and the scratch memory.
    pub fn memory(&self) -> usize {
        self.0.memory()
    }
}

impl fmt::Debug for Matmul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Matmul").field("memory", &self.memory()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::TensorType::{Q4_0, Q8_1};
    use super::*;

    #[test]
    fn weights_that_do_not_fit_their_shape_are_refused_with_the_cause() {
        Weights::new(Q4_0, 2, 64, [0; 72]).unwrap();
        Weights::quantize(Q4_0, 2, 64, &[1.0; 128]).unwrap();
        for (result, cause) in [
            (Weights::new(Q4_0, 2, 64, [0; 71]), "72 bytes, not 71"),
            (Weights::new(Q4_0, 2, 48, [0; 54]), "whole blocks"),
            (Weights::new(Q4_0, 0, 64, []), "not 0 x 64"),
            (Weights::new(Q8_1, 2, 64, [0; 144]), "Q8_1"),
            (Weights::quantize(Q4_0, 2, 64, &[1.0; 96]), "96 values"),
            (Weights::quantize(Q4_0, 1, 32, &[f32::NAN; 32]), "NaN"),
        ] {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
