//! Pure functions from a problem's shape and the target to tiles, split-K and split-KV.
//!
//! Each file is named as its family is in `kernels/`.

pub mod attention;
pub mod expert_cache;
pub mod matmul;
pub mod moe;
pub mod recurrent;
