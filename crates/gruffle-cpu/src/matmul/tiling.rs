//! The tile sizes of the quantized matmul, and the view of the weights that its inner loop takes.

use crate::simd::Simd;

/// The columns in a k-block, which share one scale of the int8 activations.
pub const BLOCK_K: usize = 32;
pub const QUADS: usize = BLOCK_K / 4;
/// The register tile: how many tokens have their int32 accumulators in registers together.
pub const TILE: usize = 4;
/// Up to this many tokens, unpacking the weights for each tile is cheaper than staging them.
pub const STREAMED_TOKENS: usize = 2 * TILE;
/// The cache block: how many tokens a task has. Their activations stay in the cache while its panels go by.
pub const TOKEN_BLOCK: usize = 128;

/// One k-block of a panel, in which a weight is its group's `step * code + offset`. A quad is four of its columns.
pub trait KBlock<S: Simd> {
    /// False if every offset is to be taken as zero.
    const HAS_OFFSETS: bool;

    fn codes(&self, simd: S, quad: usize) -> S::Bytes;
    fn step(&self, simd: S, group: usize) -> S::Floats;
    fn offset(&self, simd: S, group: usize) -> S::Floats;
}
