//! How a matmul is spread over the SMs: as a GEMV for a few tokens, and as a GEMM for more.

mod batch;
mod gemm;
mod gemv;
mod slab;

pub use batch::BatchSizes;
pub use gemm::{GemmConfig, GemmShape, ROW_PADDING, Tile, token_counts_covering};
pub use gemv::{GEMV_MAX_TOKENS, GemvBlock, GemvConfig, GemvLoad, GemvShape, dense_gemv_tokens};
pub use slab::{STAGE_BARRIER_BYTES, slab_bytes};
