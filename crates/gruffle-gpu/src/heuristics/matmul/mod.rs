//! How a matmul is spread over the SMs: as a GEMV for one token, and as a GEMM for more.

mod gemm;
mod gemv;
mod slab;

pub use gemm::{GemmConfig, GemmShape, ROW_PADDING, Tile, token_counts_covering};
pub use gemv::{Int8GemvConfig, WgmmaGemvConfig};
pub use slab::{STAGE_BARRIER_BYTES, slab_bytes};
