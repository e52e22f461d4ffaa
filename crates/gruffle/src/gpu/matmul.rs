//! The quantized matmul.

use std::ffi::c_void;
use std::fmt;

use gruffle_core::{Tensor, formats};
use gruffle_gguf::TensorType;
use gruffle_gpu::standalone::{HalfType, Numbers};

use super::device::Gpu;
use crate::error::{Error, Result};

/// A matrix in host memory, in the layout of a GGUF file: rows of whole blocks, one after another.
#[derive(Clone, Debug)]
pub struct Weights(Tensor);

impl Weights {
    /// Takes blocks as they are.
    pub fn new(format: TensorType, rows: usize, columns: usize, blocks: impl Into<Vec<u8>>) -> Result<Self> {
        let blocks = blocks.into();
        let bytes = bytes(format, rows, columns)?;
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

impl Gpu {
    /// Uploads and repacks the weights, compiles for calls of up to `max_tokens`, and allocates for those.
    ///
    /// The columns must be a multiple of 4. Weights that hold NaN or infinity are an error.
    pub fn matmul(&self, weights: &Weights, max_tokens: usize) -> Result<Matmul> {
        Ok(Matmul(gruffle_gpu::standalone::Matmul::new(&self.0, &weights.0, max_tokens)?))
    }
}

/// A matrix on a GPU, ready to multiply.
pub struct Matmul(gruffle_gpu::standalone::Matmul);

impl Matmul {
    /// Queues `output[token][row] = weights[row] . input[token]` on a stream, and returns at once.
    ///
    /// `input` is `tokens` x columns and `output` is `tokens` x rows: dense f32, at device addresses that are
    /// aligned to 16 bytes. The call allocates nothing and never waits, so a CUDA graph can capture it. The same
    /// call gives the same bits. The normalised squared error is below 1e-6 on Hopper, where activations are f16, and
    /// below 5e-4 on other GPUs, where they are int8.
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
        Ok(unsafe { self.0.launch(Numbers::F32, [input, output], tokens, stream) }?)
    }

    /// Compiles the kernels of [`Self::launch_half`] for a type, which its first calls would otherwise do.
    pub fn prepare_half(&self, kind: HalfType) -> Result<()> {
        Ok(self.0.prepare(Numbers::Half { kind, biases: 0 })?)
    }

    /// The same as [`Self::launch`], for an input and an output of f16 or bf16.
    ///
    /// `biases` has an f32 for each row, which is added before the output is rounded.
    ///
    /// # Safety
    /// The demands of [`Self::launch`] hold, for the biases too.
    pub unsafe fn launch_half(
        &mut self,
        kind: HalfType,
        input: u64,
        output: u64,
        biases: Option<u64>,
        tokens: usize,
        stream: *mut c_void,
    ) -> Result<()> {
        let numbers = Numbers::Half { kind, biases: biases.unwrap_or(0) };
        // SAFETY: the caller's promises.
        Ok(unsafe { self.0.launch(numbers, [input, output], tokens, stream) }?)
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
