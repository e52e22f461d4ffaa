//! Activations quantized to int8 by their absmax, with a scale for every k-block.

use bytemuck::{Pod, Zeroable};

use super::tiling::BLOCK_K;
use crate::elementwise::ROUNDER;
use crate::memory::Matrix;

/// One k-block of one token.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rounded {
    pub quads: [[i8; 4]; BLOCK_K / 4],
    /// The scale. It is NaN or infinite if an activation was, so that the fault reaches the products.
    pub scale: f32,
    /// The sums of the rounded numbers, which multiply the weights' offsets: of each half, and of all.
    half_sums: [f32; 2],
    sum: f32,
}

impl Rounded {
    #[inline(always)]
    fn new(x: &[f32; BLOCK_K]) -> Self {
        // As integers, magnitudes keep their order and NaN is the largest.
        let mut largest = 0;
        for x in x {
            largest = largest.max(x.abs().to_bits());
        }
        let scale = f32::from_bits(largest) / 127.0;
        let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
        let (mut codes, mut sums) = ([0; BLOCK_K], [0; 2]);
        for (code, x) in codes.iter_mut().zip(x) {
            *code = (x * inverse + ROUNDER).to_bits() as i8;
        }
        for (sum, codes) in sums.iter_mut().zip(codes.as_chunks::<{ BLOCK_K / 2 }>().0) {
            for &code in codes {
                *sum += i32::from(code);
            }
        }
        let half_sums = [scale * sums[0] as f32, scale * sums[1] as f32];
        Self { quads: bytemuck::cast(codes), scale, half_sums, sum: half_sums[0] + half_sums[1] }
    }

    /// The sum of one of the k-block's groups, which have `size` numbers each.
    #[inline(always)]
    pub fn group_sum(&self, size: usize, group: usize) -> f32 {
        if size == BLOCK_K { self.sum } else { self.half_sums[group] }
    }
}

/// Rounds the `T` rows from `first` on, k-block by k-block. The last row stands in for any beyond it.
#[inline(always)]
pub fn round_tile<const T: usize>(x: Matrix, first: usize, tile: &mut [[Rounded; T]]) {
    for token in 0..T {
        let row = x.row((first + token).min(x.rows() - 1));
        for (rounded, k_block) in tile.iter_mut().zip(row.as_chunks().0) {
            rounded[token] = Rounded::new(k_block);
        }
    }
}
