//! The launches of one matmul: a GEMV for a few tokens, and for more a GEMM after the kernel that makes its activations.

mod activations;
mod convert;
mod gemv;
mod input;
mod output;
mod workspace;

pub use activations::FusedActivations;
pub use gemv::{Gemv, Selector};
pub use input::{GemmInput, RowInput, RowNorm, RowSource};
pub use output::MatmulOutput;
pub use workspace::{ActivationWidths, GemmActivations, GroupedGemm, MatmulWorkspace, UnsortedInput};
