//! What a matmul writes, as the arguments of its epilogue.

use gruffle_core::Activation;

use super::activations::FusedActivations;
use crate::driver::Address;
use crate::kernel::attention::ToAttention;
use crate::kernel::matmul::{EpilogueType, Headroom, ToCappedRows, ToGlu, ToHalfRows, ToParts, ToRows};
use crate::kernel::moe::{SortedOutputs, ToCombined};
use crate::kernel::prologue::HalfType;
use crate::target::constants::MAX_PARTS;
use crate::target::twin::{AnyTwin, Twin};
use crate::weights::ResidentMatrix;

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

    /// Adds the f32 at `biases` unless that is null, and writes rows of 16 bits.
    pub fn half_rows(kind: HalfType, rows: Address, width: usize, biases: Address) -> Self {
        let arguments = ToHalfRows { rows, width: width as i64, biases };
        Self::new(EpilogueType::HalfRows { kind, even_width: width.is_multiple_of(2) }, arguments)
    }

    /// Applies a soft cap, and writes rows of f32.
    pub fn capped(rows: Address, width: usize, cap: f32) -> Self {
        let arguments = ToCappedRows { rows: ToRows { rows, width: width as i64 }, cap };
        Self::new(EpilogueType::CappedRows { even_width: width.is_multiple_of(2) }, arguments)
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

    /// Applies a GLU to the matrix's alternating gate and up rows.
    pub fn glu(
        activation: Activation,
        matrix: &ResidentMatrix,
        out: &FusedActivations,
        tokens: usize,
    ) -> Self {
        let width = matrix.result_width();
        let Some((inv_scales, f16_out)) = out.inv_scales.zip(out.f16(tokens)) else {
            return Self::new(
                EpilogueType::GatedRows(activation),
                ToRows { rows: out.f32_rows(), width: width as i64 },
            );
        };
        let headroom = Headroom {
            column_absmax: if activation == Activation::ClampedSilu { 0 } else { matrix.column_absmax },
            inv_scales,
            scales: f16_out.scales,
            row_norm_product: matrix.row_norm_product(),
        };
        let arguments = ToGlu {
            f16_out,
            f32_out: out.f32_rows(),
            inv_scales,
            width: width as i32,
            half_block: matrix.sections[0].half_block() as i32,
        };
        Self { headroom, ..Self::new(EpilogueType::Glu(activation), arguments) }
    }

    /// Adds a GEMV's combined experts to their addends, and writes rows of f32.
    pub fn combined(arguments: ToCombined) -> Self {
        Self::new(EpilogueType::Combined, arguments)
    }

    /// Writes a grouped GEMM's results for the kernel that brings them back to their tokens.
    pub fn sorted(outputs: SortedOutputs) -> Self {
        Self::new(EpilogueType::SortedOutputs, outputs)
    }

    /// Applies RoPE, and stores queries, keys and values for attention.
    pub fn attention(padded_head: usize, arguments: ToAttention) -> Self {
        Self::new(EpilogueType::Attention { padded_head }, arguments)
    }
}
