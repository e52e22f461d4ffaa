//! The launches of one matmul: a GEMV for one token, and for more a GEMM after the kernel that makes its activations.

mod activations;
mod operands;
mod workspace;

pub use activations::FusedActivations;
pub use operands::{MatmulInput, MatmulOutput};
pub use workspace::{ActivationWidths, GroupedGemm, MatmulWorkspace};
