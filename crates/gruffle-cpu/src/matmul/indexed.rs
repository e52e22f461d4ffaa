//! Panels of the formats that have a codebook.
//!
//! A few k-blocks at a time are looked up and staged as bytes, and from there on all these formats share the
//! kernels of Q8_0. The lookup reads bundles with a lane for each row:
//!
//! ```text
//! d        16 x f16              if the format has one
//! scales   16 x u8 per group     if it has a choice of them
//! codes    a line per octet
//! ```
//!
//! A grid's codes take much more room than its indices. So such a panel keeps the file's blocks, and each
//! bundle is spread out when it is needed.

use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice, from_bytes, pod_read_unaligned};
use gruffle_core::formats::{Indexed, MAX_GROUPS, MAX_WEIGHTS, Q8_0};
use gruffle_core::{TensorType, with_indexed};

use super::integer::{PREFETCH_BYTES, UnpackedKBlock, add_stage};
use super::layout::{HALVES, LINE};
use super::rounded::Rounded;
use super::tiling::{BLOCK_K, QUADS};
use crate::simd::{LANES, Line, Simd, vectorised};

const OCTET: usize = 8;
const STAGE: usize = MAX_WEIGHTS / BLOCK_K;
const LARGEST_BUNDLE: usize = HALVES + MAX_GROUPS * LANES + MAX_WEIGHTS / OCTET * LINE;

/// Room for the k-blocks that have been looked up, and for a bundle on its way there.
#[derive(Zeroable)]
pub struct Stage {
    k_blocks: [UnpackedKBlock; STAGE],
    spread: [u8; LARGEST_BUNDLE],
}

/// One format's panels.
pub struct Format<S> {
    simd: S,
    group: usize,
    block_weights: usize,
    block_bytes: usize,
    bundle_bytes: usize,
    write: fn(&[u8], usize, &mut [u8]),
    unpack: fn(S, &[u8], &mut Stage),
}

impl<S: Simd> Format<S> {
    /// The panel code for a format, or `None` if the format has no codebook.
    pub fn of(simd: S, kind: TensorType) -> Option<Self> {
        with_indexed!(kind, B => Some(Self {
            simd,
            group: B::GROUP,
            block_weights: B::WEIGHTS,
            block_bytes: size_of::<B>(),
            bundle_bytes: Bundle::<B>::RESIDENT_BYTES,
            write: Bundle::<B>::write,
            unpack: Bundle::<B>::unpack::<S>,
        }), _ => None)
    }

    pub fn panel_bytes(&self, columns: usize) -> usize {
        columns / self.block_weights * self.bundle_bytes
    }

    pub fn write_row(&self, row: &[u8], lane: usize, panel: &mut [u8]) {
        for (block, bundle) in
            row.chunks_exact(self.block_bytes).zip(panel.chunks_exact_mut(self.bundle_bytes))
        {
            (self.write)(block, lane, bundle);
        }
    }

    /// Multiplies a panel by `x`, which has all k-blocks of one tile of tokens, then those of the next.
    pub fn multiply<const T: usize>(
        &self,
        panel: &[u8],
        x: &[[Rounded; T]],
        stage: &mut Stage,
        results: &mut [[Line; T]],
    ) {
        let simd = self.simd;
        let k_blocks = x.len() / results.len();
        results.fill([[0.0; LANES]; T]);
        for (first, bundles) in (0..).step_by(STAGE).zip(panel.chunks(self.panel_bytes(MAX_WEIGHTS))) {
            (self.unpack)(simd, bundles, stage);
            let stage = &stage.k_blocks[..STAGE.min(k_blocks - first)];
            match self.group {
                BLOCK_K => add_stage::<S, Q8_0, BLOCK_K, T>(simd, stage, x, first, results),
                _ => add_stage::<S, Q8_0, { BLOCK_K / 2 }, T>(simd, stage, x, first, results),
            }
        }
    }

    pub fn widen_row(&self, panel: &[u8], lane: usize, row: &mut [f32]) {
        let mut stage = Stage::zeroed();
        for (bundles, row) in panel.chunks(self.panel_bytes(MAX_WEIGHTS)).zip(row.chunks_mut(MAX_WEIGHTS)) {
            (self.unpack)(self.simd, bundles, &mut stage);
            for (k_block, numbers) in stage.k_blocks.iter().zip(row.chunks_mut(BLOCK_K)) {
                for (column, number) in numbers.iter_mut().enumerate() {
                    let level = k_block.codes[column / 4][4 * lane + column % 4] ^ zero::<S>();
                    *number = k_block.groups[column / self.group][0][lane] * f32::from(level.cast_signed());
                }
            }
        }
    }
}

/// The staged byte of a level of zero.
const fn zero<S: Simd>() -> u8 {
    if S::SIGNED_BYTES { 0 } else { 128 }
}

/// One block of each row of a panel.
struct Bundle<B>(PhantomData<B>);

impl<B: Indexed> Bundle<B> {
    const HAS_GRID: bool = !B::CODEBOOK.grid.is_empty();
    const HAS_SCALES: bool = B::SCALES.len() > 1;
    const K_BLOCKS: usize = B::WEIGHTS / BLOCK_K;

    const SCALES_AT: usize = B::HAS_D as usize * HALVES;
    const CODES_AT: usize = Self::SCALES_AT + Self::HAS_SCALES as usize * B::GROUPS * LANES;
    const BYTES: usize = Self::CODES_AT + B::WEIGHTS / OCTET * LINE;
    const RESIDENT_BYTES: usize = if Self::HAS_GRID { LANES * size_of::<B>() } else { Self::BYTES };

    fn write(block: &[u8], lane: usize, bundle: &mut [u8]) {
        match Self::HAS_GRID {
            true => bundle[lane * block.len()..][..block.len()].copy_from_slice(block),
            false => Self::spread(from_bytes(block), lane, bundle),
        }
    }

    #[inline(always)]
    fn spread(block: &B, lane: usize, bundle: &mut [u8]) {
        let bundle = &mut bundle[..Self::BYTES];
        let lane = lane % LANES;
        if B::HAS_D {
            bundle[2 * lane..][..2].copy_from_slice(&block.d().to_ne_bytes());
        }
        for group in 0..B::GROUPS * usize::from(Self::HAS_SCALES) {
            bundle[Self::SCALES_AT + group * LANES + lane] = block.scale(group);
        }
        // There are two loops so that the inner one is unrolled and its shifts are constants.
        for k_block in 0..Self::K_BLOCKS {
            for index in 0..BLOCK_K / OCTET {
                let index = k_block * BLOCK_K / OCTET + index;
                let at = Self::CODES_AT + index * LINE + 4 * lane;
                bundle[at..][..4].copy_from_slice(&block.octet(index).0.to_le_bytes());
            }
        }
    }

    #[inline(never)]
    fn spread_all(blocks: &[B], bundle: &mut [u8; LARGEST_BUNDLE]) {
        for (lane, block) in blocks.iter().enumerate() {
            Self::spread(block, lane, bundle);
        }
    }

    fn unpack<S: Simd>(simd: S, bundles: &[u8], Stage { k_blocks, spread }: &mut Stage) {
        let mut levels = [0; 16];
        for (byte, level) in levels.iter_mut().zip(B::CODEBOOK.levels) {
            *byte = level.cast_unsigned() ^ zero::<S>();
        }
        vectorised!(simd, {
            simd.prefetch_all(bundles.as_ptr().wrapping_add(PREFETCH_BYTES), bundles.len());
            for (mut bundle, k_blocks) in
                bundles.chunks_exact(Self::RESIDENT_BYTES).zip(k_blocks.chunks_exact_mut(Self::K_BLOCKS))
            {
                if Self::HAS_GRID {
                    Self::spread_all(cast_slice(bundle), spread);
                    bundle = spread;
                }
                let d = if B::HAS_D {
                    simd.widen_f16(&pod_read_unaligned(&bundle[..HALVES]))
                } else {
                    simd.splat(1.0)
                };
                let lines =
                    bundle[Self::CODES_AT..].as_chunks::<LINE>().0.as_chunks::<{ BLOCK_K / OCTET }>().0;
                for (index, (k_block, lines)) in k_blocks.iter_mut().zip(lines).enumerate() {
                    for quad in 0..QUADS {
                        let codes = simd.field(simd.load_bytes(&lines[quad / 2]), 4, quad % 2 * 4, 0);
                        k_block.codes[quad] = simd.store_bytes(simd.look_up(&levels, codes));
                    }
                    for group in 0..BLOCK_K / B::GROUP {
                        let step =
                            simd.mul(d, simd.load(&Self::scales(bundle, index * BLOCK_K / B::GROUP + group)));
                        k_block.groups[group][0] = simd.store(step);
                        if !S::SIGNED_BYTES {
                            k_block.groups[group][1] =
                                simd.store(simd.mul(step, simd.splat(-f32::from(zero::<S>()))));
                        }
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn scales(bundle: &[u8], group: usize) -> Line {
        let mut scales = [B::SCALES[0]; LANES];
        if Self::HAS_SCALES {
            for (scale, &index) in scales.iter_mut().zip(&bundle[Self::SCALES_AT + group * LANES..][..LANES])
            {
                *scale = B::SCALES[usize::from(index) % B::SCALES.len()];
            }
        }
        scales
    }
}
