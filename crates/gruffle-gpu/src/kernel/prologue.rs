//! The prologues of the matmul kernels: see `kernels/matmul/prologue.cuh` and `sources.cuh`.

use std::fmt;

use gruffle_core::Activation;

use crate::driver::Address;
use crate::target::twin::{AnyTwin, records, twins};

records! {
    /// The twin of `PlainRows` and of `HalfRows`.
    struct PlainRows { x: Address }
    struct GatedRows { gate: Address, up: Address }
    struct ResidualRows {
        residual: Address, branches: [Address; 2], branch_weights: [Address; 2], weights: Address, out: Address,
        epsilon: f32, scale: f32,
    }
    /// The tokens of a GEMM that each input row becomes. The addresses are null if each row is its own token.
    struct RowScatter { places: Address, expert_rows: Address, sorted_rows: Address, sources: Address, copies: i64 }
}

twins! {
    struct Prologue { source: AnyTwin, norm_weights: Address, columns: i32, inv_count: f32, epsilon: f32, scale: f32 }
    struct StoreSource { source: AnyTwin, columns: i64 }
}

/// A float of 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HalfType {
    /// IEEE 754's half precision.
    F16,
    /// bfloat16, which is the high half of an f32.
    BF16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SourceType {
    Plain,
    Half(HalfType),
    Gated(Activation),
    Residual { branches: usize },
}

impl SourceType {
    /// Whether the source only loads one row.
    pub fn is_plain(self) -> bool {
        matches!(self, Self::Plain | Self::Half(_))
    }
}

/// The columns over which a norm takes its mean. The variants are spelled as in C++.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NormOver {
    Nothing,
    Row,
    KBlock,
}

/// The prologue that a matmul kernel is instantiated with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PrologueType {
    pub norm: NormOver,
    pub source: SourceType,
}

/// Writes the type in C++.
impl fmt::Display for SourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain => write!(f, "PlainRows"),
            Self::Half(kind) => write!(f, "HalfRows<{kind:?}Pairs>"),
            Self::Gated(activation) => write!(f, "GatedRows<{activation:?}>"),
            Self::Residual { branches } => write!(f, "ResidualRows<{branches}>"),
        }
    }
}

/// Writes the type in C++.
impl fmt::Display for PrologueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prologue<NormOver::{:?}, {}>", self.norm, self.source)
    }
}
