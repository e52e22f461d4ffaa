//! The int8 GEMV and GEMM microkernels: a quantized panel times int8 activations.
//!
//! A group adds `step * scale * dot(codes, x) + offset * sum(x)` to each row's result. The rows are the lanes,
//! and a quad of x goes to all of them, so no sum ever crosses lanes. Both kernels add in the same order, so a
//! token's result does not depend on the size of its step.

use std::marker::PhantomData;
use std::ptr;

use bytemuck::Zeroable;
use gruffle_core::formats::Block;

use super::layout::{Bundle, PackedKBlock};
use super::rounded::Rounded;
use super::tiling::{BLOCK_K, KBlock, QUADS, TILE};
use crate::simd::{ByteLine, LANES, Line, Simd, vectorised};

/// K-blocks that are unpacked at a time. They stay in the first-level cache.
const STAGE: usize = 24;
/// The prefetch distance for weights that are staged, which covers the latency of memory.
pub const PREFETCH_BYTES: usize = 2048;

/// Unrolls a block over the quads, so that its shifts are constants.
macro_rules! each_quad {
    (|$quad:ident| $body:block) => {
        each_quad!(@ $quad $body 0 1 2 3 4 5 6 7)
    };
    (@ $quad:ident $body:block $($index:literal)*) => {{
        $({
            let $quad: usize = $index;
            $body
        })*
    }};
}

/// The GEMV for a few tokens, which is memory-bound: it unpacks the weights in registers as they stream by.
pub fn streamed<S: Simd, B: Block, const T: usize>(simd: S, panel: &[u8], x: &[[Rounded; T]]) -> [Line; T] {
    vectorised!(simd, {
        let mut results = [simd.splat(0.0); T];
        let bundles = panel.chunks_exact(Bundle::<S, B>::BYTES);
        for (bytes, x) in bundles.zip(x.chunks_exact(Bundle::<S, B>::K_BLOCKS)) {
            let bundle = Bundle::<S, B>::read(simd, bytes);
            for (index, x) in x.iter().enumerate() {
                for line in bundle.lines_of(index) {
                    simd.read_ahead(line);
                }
                add_k_block::<S, B, T>(simd, &bundle.k_block(index), B::GROUP, x, &mut results);
            }
        }
        let mut lines = [[0.0; LANES]; T];
        for token in 0..T {
            lines[token] = simd.store(results[token]);
        }
        lines
    })
}

/// Room for the k-blocks that [`staged`] has unpacked.
#[derive(Zeroable)]
pub struct Stage([UnpackedKBlock; STAGE]);

/// The GEMM for many tokens, which is compute-bound: it unpacks a run of k-blocks once, and takes every tile of
/// tokens over it. `x` has all k-blocks of one tile, then those of the next.
pub fn staged<S: Simd, B: Block>(
    simd: S,
    panel: &[u8],
    x: &[[Rounded; TILE]],
    stage: &mut Stage,
    results: &mut [[Line; TILE]],
) {
    const { assert!(STAGE.is_multiple_of(Bundle::<S, B>::K_BLOCKS)) };
    let stage_bytes = STAGE / Bundle::<S, B>::K_BLOCKS * Bundle::<S, B>::BYTES;
    results.fill([[0.0; LANES]; TILE]);
    for (index, bytes) in panel.chunks(stage_bytes).enumerate() {
        let stage = unpack::<S, B>(simd, bytes, stage);
        if const { B::GROUP == BLOCK_K } {
            add_stage::<S, B, BLOCK_K, TILE>(simd, stage, x, index * STAGE, results);
        } else {
            add_stage::<S, B, { BLOCK_K / 2 }, TILE>(simd, stage, x, index * STAGE, results);
        }
    }
}

/// Takes every tile of tokens over the unpacked k-blocks from `first` on, whose codes are as wide as `B`'s.
pub fn add_stage<S: Simd, B: Block, const GROUP: usize, const T: usize>(
    simd: S,
    stage: &[UnpackedKBlock],
    x: &[[Rounded; T]],
    first: usize,
    results: &mut [[Line; T]],
) {
    let k_blocks = x.len() / results.len();
    vectorised!(simd, {
        for (lines, x) in results.iter_mut().zip(x.chunks_exact(k_blocks)) {
            let mut tile = [simd.splat(0.0); T];
            for token in 0..T {
                tile[token] = simd.load(&lines[token]);
            }
            for (k_block, x) in stage.iter().zip(&x[first..]) {
                // Prefetch the next tile's k-block, which the hardware prefetcher would not guess.
                simd.prefetch_all(ptr::from_ref(x).wrapping_add(k_blocks).cast(), size_of_val(x));
                add_k_block::<S, B, T>(simd, &Staged::<B>(k_block, PhantomData), GROUP, x, &mut tile);
            }
            for token in 0..T {
                lines[token] = simd.store(tile[token]);
            }
        }
    });
}

#[inline(always)]
fn add_k_block<S: Simd, B: Block, const T: usize>(
    simd: S,
    k_block: &impl KBlock<S>,
    group_size: usize,
    x: &[Rounded; T],
    results: &mut [S::Floats; T],
) {
    let mut sums = [simd.no_sums(); T];
    each_quad!(|quad| {
        let (group, index) = (4 * quad / group_size, quad % (group_size / 4));
        let codes = k_block.codes(simd, quad);
        for token in 0..T {
            sums[token] = simd.dot::<B>(sums[token], codes, x[token].quads[quad], index);
        }
        if index + 1 == group_size / 4 {
            add_group(simd, k_block, group_size, group, x, &mut sums, results);
        }
    });
}

/// Moves a group's integer sums into the results.
#[inline(always)]
fn add_group<S: Simd, P: KBlock<S>, const T: usize>(
    simd: S,
    k_block: &P,
    group_size: usize,
    group: usize,
    x: &[Rounded; T],
    sums: &mut [S::Sums; T],
    results: &mut [S::Floats; T],
) {
    let (step, offset) = (k_block.step(simd, group), k_block.offset(simd, group));
    for token in 0..T {
        let scale = simd.mul(step, simd.splat(x[token].scale));
        results[token] = simd.mul_add(simd.total(sums[token]), scale, results[token]);
        if P::HAS_OFFSETS {
            results[token] =
                simd.mul_add(offset, simd.splat(x[token].group_sum(group_size, group)), results[token]);
        }
        sums[token] = simd.no_sums();
    }
}

#[derive(Zeroable)]
#[repr(C, align(64))]
pub struct UnpackedKBlock {
    pub codes: [ByteLine; QUADS],
    /// A step and an offset for each group.
    pub groups: [[Line; 2]; 2],
}

fn unpack<'a, S: Simd, B: Block>(simd: S, bundles: &[u8], stage: &'a mut Stage) -> &'a [UnpackedKBlock] {
    let stage = &mut stage.0[..bundles.len() / Bundle::<S, B>::BYTES * Bundle::<S, B>::K_BLOCKS];
    vectorised!(simd, {
        let unpacked = stage.chunks_exact_mut(Bundle::<S, B>::K_BLOCKS);
        for (bytes, unpacked) in bundles.chunks_exact(Bundle::<S, B>::BYTES).zip(unpacked) {
            let bundle = Bundle::<S, B>::read(simd, bytes);
            for (index, unpacked) in unpacked.iter_mut().enumerate() {
                let k_block = bundle.k_block(index);
                for line in bundle.lines_of(index) {
                    simd.prefetch(line.wrapping_add(PREFETCH_BYTES));
                }
                each_quad!(|quad| { unpacked.codes[quad] = simd.store_bytes(k_block.codes(simd, quad)) });
                for group in 0..BLOCK_K / B::GROUP {
                    unpacked.groups[group] =
                        [simd.store(k_block.step(simd, group)), simd.store(k_block.offset(simd, group))];
                }
            }
        }
    });
    stage
}

struct Staged<'a, B>(&'a UnpackedKBlock, PhantomData<B>);

impl<S: Simd, B: Block> KBlock<S> for Staged<'_, B> {
    const HAS_OFFSETS: bool = PackedKBlock::<S, B>::HAS_OFFSETS;

    #[inline(always)]
    fn codes(&self, simd: S, quad: usize) -> S::Bytes {
        simd.load_bytes(&self.0.codes[quad])
    }

    #[inline(always)]
    fn step(&self, simd: S, group: usize) -> S::Floats {
        simd.load(&self.0.groups[group][0])
    }

    #[inline(always)]
    fn offset(&self, simd: S, group: usize) -> S::Floats {
        simd.load(&self.0.groups[group][1])
    }
}
