//! What a matmul reads, as the arguments of its prologue.

use gruffle_core::Activation;

use crate::driver::Address;
use crate::kernel::Launch;
use crate::kernel::matmul::{Activations, MatmulKernel};
use crate::kernel::prologue::{
    GatedRows, HalfType, NormOver, PlainRows, Prologue, PrologueType, ResidualRows, SourceType, StoreSource,
};
use crate::target::constants::BLOCK_K;
use crate::target::twin::AnyTwin;

/// What a GEMM multiplies its weights by.
#[derive(Clone, Copy)]
pub enum GemmInput {
    Rows(RowInput),
    /// Activations that an earlier kernel has made.
    F16(Activations),
}

/// Rows, as a GEMV and the kernels that make activations read them.
#[derive(Clone, Copy)]
pub struct RowInput {
    pub source: RowSource,
    pub norm: Option<RowNorm>,
}

#[derive(Clone, Copy)]
pub enum RowSource {
    Plain(Address),
    Half(HalfType, Address),
    Gated(Activation, GatedRows),
    Residual(ResidualRows),
}

/// An RMS norm of each K block if the source is gated, and otherwise of each row.
#[derive(Clone, Copy)]
pub struct RowNorm {
    pub weights: Address,
    pub epsilon: f32,
    pub scale: f32,
}

impl RowSource {
    /// Computes the source's rows and stores them, with no matmul.
    pub fn store(self, rows: usize, columns: usize) -> Launch {
        let arguments = StoreSource { source: self.arguments(), columns: columns as i64 };
        Launch::new(MatmulKernel::StoreSource(self.kind()), rows, arguments)
    }

    fn kind(self) -> SourceType {
        match self {
            Self::Plain(_) => SourceType::Plain,
            Self::Half(kind, _) => SourceType::Half(kind),
            Self::Gated(activation, _) => SourceType::Gated(activation),
            Self::Residual(rows) => {
                SourceType::Residual { branches: if rows.branches[1] == 0 { 1 } else { 2 } }
            }
        }
    }

    fn arguments(self) -> AnyTwin {
        match self {
            Self::Plain(x) | Self::Half(_, x) => Box::new(PlainRows { x }),
            Self::Gated(_, rows) => Box::new(rows),
            Self::Residual(rows) => Box::new(rows),
        }
    }
}

impl RowInput {
    pub fn plain(rows: Address) -> Self {
        Self { source: RowSource::Plain(rows), norm: None }
    }

    pub fn kind(self) -> PrologueType {
        let norm = match (self.norm, self.source) {
            (None, _) => NormOver::Nothing,
            (_, RowSource::Gated(..)) => NormOver::KBlock,
            _ => NormOver::Row,
        };
        PrologueType { norm, source: self.source.kind() }
    }

    pub fn arguments(self, columns: usize) -> Prologue {
        let RowNorm { weights, epsilon, scale } =
            self.norm.unwrap_or(RowNorm { weights: 0, epsilon: 0.0, scale: 1.0 });
        let count = if self.kind().norm == NormOver::KBlock { BLOCK_K } else { columns };
        Prologue {
            source: self.source.arguments(),
            norm_weights: weights,
            columns: columns as i32,
            inv_count: (count as f32).recip(),
            epsilon,
            scale,
        }
    }
}
