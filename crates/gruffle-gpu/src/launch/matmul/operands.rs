//! What a matmul reads and what it writes, as the arguments of its prologue and its epilogue.

use gruffle_core::Activation;

use super::activations::FusedActivations;
use crate::driver::Address;
use crate::kernel::attention::ToAttention;
use crate::kernel::matmul::{Activations, EpilogueType, Headroom, NormPrologue, ToGlu, ToParts, ToRows};
use crate::target::constants::MAX_PARTS;
use crate::target::twin::{AnyTwin, Twin};
use crate::weights::ResidentMatrix;

/// What a matmul multiplies its weights by.
#[derive(Clone, Copy)]
pub enum MatmulInput {
    /// Rows of f32, through an RMS norm unless its weights are null.
    Rows {
        rows: Address,
        norm_weights: Address,
        epsilon: f32,
    },
    Fused(FusedActivations),
}

impl MatmulInput {
    /// The input as rows of f32, which is how the GEMV and the kernels that make activations read it.
    pub(super) fn prologue(self, matrix: &ResidentMatrix) -> NormPrologue {
        let columns = matrix.columns as i32;
        match self {
            Self::Rows { rows, norm_weights, epsilon } => {
                NormPrologue { rows, norm_weights, columns, epsilon }
            }
            Self::Fused(fused) => NormPrologue { rows: fused.f32_rows(), columns, ..NormPrologue::default() },
        }
    }

    /// The f16 activations, if an earlier kernel has made them.
    pub(super) fn ready_f16(self, tokens: usize) -> Option<Activations> {
        match self {
            Self::Fused(fused) => Some(fused.f16(tokens)).filter(|f16| f16.bytes != 0),
            Self::Rows { .. } => None,
        }
    }
}

/// What becomes of a matmul's accumulators.
pub struct MatmulOutput {
    pub(super) epilogue: EpilogueType,
    pub(super) arguments: AnyTwin,
    /// For a GLU that writes f16, the kernel that makes this matmul's activations also sets the output's scales.
    pub(super) headroom: Headroom,
}

impl MatmulOutput {
    fn new(epilogue: EpilogueType, arguments: impl Twin + 'static) -> Self {
        Self { epilogue, arguments: Box::new(arguments), headroom: Headroom::default() }
    }

    /// Writes rows of f32, or with `add` adds to those that are there.
    pub fn rows(rows: Address, width: usize, add: bool) -> Self {
        Self::new(
            EpilogueType::Rows { add, even_width: width.is_multiple_of(2) },
            ToRows { rows, width: width as i64 },
        )
    }

    /// Writes the result of each tensor that the matrix joins to its own rows.
    pub fn parts(outs: &[ToRows], matrix: &ResidentMatrix) -> Self {
        let mut arguments = ToParts { parts: Default::default(), starts: [i32::MAX; MAX_PARTS] };
        arguments.parts[..outs.len()].copy_from_slice(outs);
        for (start, row) in arguments.starts.iter_mut().zip(matrix.part_starts()) {
            *start = row as i32;
        }
        Self::new(EpilogueType::Parts { even_widths: outs.iter().all(|out| out.width % 2 == 0) }, arguments)
    }

    /// Applies a GLU to the matrix's alternating gate and up rows, which gives `width` columns.
    pub fn glu(
        activation: Activation,
        matrix: &ResidentMatrix,
        out: &FusedActivations,
        width: usize,
        tokens: usize,
    ) -> Self {
        let width = width as i64;
        let Some(inv_scales) = out.inv_scales else {
            return Self::new(EpilogueType::GatedRows(activation), ToRows { rows: out.f32_rows(), width });
        };
        let f16_out = out.f16(tokens);
        let headroom = Headroom {
            column_absmax: matrix.column_absmax,
            inv_scales,
            scales: f16_out.scales,
            row_norm_product: matrix.row_norm_product(),
        };
        let arguments = ToGlu { f16_out, f32_out: out.f32_rows(), width, inv_scales };
        Self { headroom, ..Self::new(EpilogueType::Glu(activation), arguments) }
    }

    /// Applies RoPE, and stores queries, keys and values for attention.
    pub fn attention(padded_head: usize, arguments: ToAttention) -> Self {
        Self::new(EpilogueType::Attention { padded_head }, arguments)
    }
}
