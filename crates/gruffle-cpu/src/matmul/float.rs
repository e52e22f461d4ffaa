//! Products of a panel of floats with f32 rows: for F32, F16 and BF16 weights, and for the KV cache.
//!
//! Such a panel is its columns, one after another, each with a lane for every row.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::simd::{LANES, Line, Simd, vectorised};

/// The most rows of x whose sums fit the registers of AVX2.
const TILE: usize = 6;
const PREFETCH_BYTES: usize = 2048;

pub trait Float: Pod + Send + Sync {
    fn widen<S: Simd>(simd: S, column: &[Self; LANES]) -> S::Floats;
}

impl Float for f32 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &Line) -> S::Floats {
        simd.load(column)
    }
}

impl Float for f16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &[Self; LANES]) -> S::Floats {
        simd.widen_f16(column)
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, column: &[Self; LANES]) -> S::Floats {
        simd.widen_bf16(column)
    }
}

/// Adds to each of `results` the panel's product with a row of `x`. The rows start `stride` apart.
pub fn add_products<S: Simd, F: Float>(
    simd: S,
    panel: &[[F; LANES]],
    x: &[f32],
    stride: usize,
    results: &mut [Line],
) {
    vectorised!(simd, {
        for (index, results) in results.chunks_mut(TILE).enumerate() {
            let x = &x[index * TILE * stride..];
            match results.len() {
                1 => add_tile::<S, F, 1>(simd, panel, x, stride, results),
                2 => add_tile::<S, F, 2>(simd, panel, x, stride, results),
                3 => add_tile::<S, F, 3>(simd, panel, x, stride, results),
                4 => add_tile::<S, F, 4>(simd, panel, x, stride, results),
                5 => add_tile::<S, F, 5>(simd, panel, x, stride, results),
                _ => add_tile::<S, F, TILE>(simd, panel, x, stride, results),
            }
        }
    })
}

#[inline(always)]
fn add_tile<S: Simd, F: Float, const T: usize>(
    simd: S,
    panel: &[[F; LANES]],
    x: &[f32],
    stride: usize,
    results: &mut [Line],
) {
    let mut rows = [x; T];
    let mut sums = [simd.splat(0.0); T];
    for row in 0..T {
        (rows[row], sums[row]) = (&x[row * stride..][..panel.len()], simd.load(&results[row]));
    }
    for (index, column) in panel.iter().enumerate() {
        simd.prefetch(column.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
        let column = F::widen(simd, column);
        for row in 0..T {
            sums[row] = simd.mul_add(column, simd.splat(rows[row][index]), sums[row]);
        }
    }
    for row in 0..T {
        results[row] = simd.store(sums[row]);
    }
}
