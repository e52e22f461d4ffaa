//! Fusion and liveness: a program as the nodes that the GPU runs, and the buffers that their values live in.
//!
//! `walk` knows which ops a node may absorb, `fuse` walks the program, and each family's file has its rules.

mod attention;
mod buffers;
mod expert_cache;
mod fuse;
mod fusion_plan;
mod join;
mod matmul;
mod moe;
mod node;
mod operands;
mod print;
mod recurrent;
mod residual;
mod segments;
#[cfg(test)]
mod tests;
mod walk;

pub use expert_cache::CachedMixture;
pub use fusion_plan::FusionPlan;
pub use node::{FusedHead, FusedScan, MoeNode, Node, Router, Routing};
pub use operands::{Addends, Epilogue, Linear, Norm, Prologue, Residual, Scale, Source, Update};
pub use segments::PlannedSegment;
