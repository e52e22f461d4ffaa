//! Turns one tensor into its new format, piece by piece and row by row.

use std::ops::Range;

use gruffle_core::formats::{self, QuantizeError};
use gruffle_gguf::{Tensor, TensorType};
use rayon::prelude::*;

use super::error::{ConvertError, Result};

/// About this many weights are converted at a time.
const PIECE_WEIGHTS: usize = 1 << 23;

/// A tensor under its final name, but still in its source's format and order of rows.
pub(super) struct SourceTensor {
    pub tensor: Tensor,
    pub order: RowOrder,
}

impl From<Tensor> for SourceTensor {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, order: RowOrder::Same }
    }
}

#[derive(Clone, Copy)]
pub(super) enum RowOrder {
    Same,
    /// Interleaves the two halves of each head. RoPE in transformers pairs element i of a head with element i + half,
    /// whereas GGUF's llama pairs neighbours.
    Interleaved {
        head_size: usize,
    },
}

impl RowOrder {
    fn source_row(self, row: usize) -> usize {
        let Self::Interleaved { head_size } = self else { return row };
        let within = row % head_size;
        row - within + within / 2 + within % 2 * (head_size / 2)
    }
}

/// A tensor and the format that it is to have.
pub(super) struct Job {
    pub source: SourceTensor,
    pub kind: TensorType,
}

impl Job {
    /// The tensor's entry in the file's index: its name, shape and format.
    pub fn entry(&self) -> (&str, &[usize], TensorType) {
        (&self.source.tensor.name, &self.source.tensor.shape, self.kind)
    }

    pub fn bytes(&self) -> usize {
        self.source.tensor.rows() * self.row_bytes()
    }

    /// The converted data in order, a few megabytes at a time.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let tensor = &self.source.tensor;
        let rows = if tensor.data.is_empty() { 0 } else { tensor.rows() };
        let step = PIECE_WEIGHTS.div_ceil(tensor.columns().max(1));
        (0..rows).step_by(step).map(move |start| {
            self.encode(start..rows.min(start + step)).map_err(|cause| {
                ConvertError::Source(format!("tensor {} cannot be converted: {cause}", tensor.name))
            })
        })
    }

    fn row_bytes(&self) -> usize {
        self.source.tensor.columns() / self.kind.block_weights() * self.kind.block_bytes()
    }

    fn encode(&self, rows: Range<usize>) -> std::result::Result<Vec<u8>, QuantizeError> {
        let SourceTensor { tensor, order } = &self.source;
        let mut piece = vec![0; rows.len() * self.row_bytes()];
        let widened = || vec![0.0; tensor.columns()];
        piece.par_chunks_mut(self.row_bytes()).zip(rows).try_for_each_init(
            widened,
            |weights, (out, row)| {
                let stored = tensor.row(order.source_row(row));
                formats::dequantize(tensor.kind, stored, weights);
                if tensor.kind != self.kind {
                    return formats::quantize(self.kind, weights, out);
                }
                // Copying keeps the bits, which quantizing again might not.
                out.copy_from_slice(stored);
                formats::check_finite(weights)
            },
        )?;
        Ok(piece)
    }
}
