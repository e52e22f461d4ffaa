//! What all formats with a codebook have in common.

use bytemuck::Pod;
use gruffle_gguf::TensorType;
use half::f16;

use super::codebook::{Codebook, Octet};

/// A block of weights whose codes index a codebook, laid out as in a file. Its alignment is 1, so any bytes can be
/// cast to it.
///
/// Weight i has the value
///
/// ```text
/// d() * SCALES[scale(i / GROUP)] * CODEBOOK.levels[octet(i / 8).code(i % 8)]
/// ```
pub trait Indexed: Pod + Send + Sync {
    /// The format's id.
    const KIND: TensorType;
    /// Weights in a block.
    const WEIGHTS: usize = Self::KIND.block_weights();
    /// Weights that share a scale: 16 or 32.
    const GROUP: usize;
    /// Groups in a block.
    const GROUPS: usize = Self::WEIGHTS / Self::GROUP;
    /// What the codes stand for.
    const CODEBOOK: Codebook;
    /// The value of each scale index. The table's length is a power of two.
    const SCALES: &'static [f32];
    /// Whether a block has a `d`. One that has none begins with a byte for each scale.
    const HAS_D: bool = true;

    /// The block's super-scale, which multiplies every group's scale.
    fn d(&self) -> f16;

    /// Replaces the `d` of a block that has one. Most begin with it.
    fn set_d(&mut self, d: f16) {
        bytemuck::bytes_of_mut(self)[..2].copy_from_slice(&d.to_le_bytes());
    }

    /// A group's index into `SCALES`.
    fn scale(&self, group: usize) -> u8;

    /// The codes of the eight weights from `8 * index` on.
    fn octet(&self, index: usize) -> Octet;
}

/// Dequantizes blocks to f32.
pub fn dequantize<B: Indexed>(blocks: &[B], weights: &mut [f32]) {
    for (block, weights) in blocks.iter().zip(weights.chunks_exact_mut(B::WEIGHTS)) {
        let d = block.d().to_f32();
        for (index, weights) in weights.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let step = d * B::SCALES[usize::from(block.scale(8 * index / B::GROUP))];
            let octet = block.octet(index);
            *weights = std::array::from_fn(|i| step * f32::from(B::CODEBOOK.levels[octet.code(i)]));
        }
    }
}

/// A table of scales at even distances.
pub(super) const fn ladder<const N: usize>(first: f32, distance: f32) -> [f32; N] {
    let (mut scales, mut index) = ([0.0; N], 0);
    while index < N {
        scales[index] = first + distance * index as f32;
        index += 1;
    }
    scales
}

/// Number `index` of those that take `BITS` bits each, from the lowest bits of the first byte on.
#[inline]
pub(super) fn packed<const BITS: usize>(bytes: &[u8], index: usize) -> u8 {
    bytes[index * BITS / 8] >> (index * BITS % 8) & ((1 << BITS) - 1)
}
