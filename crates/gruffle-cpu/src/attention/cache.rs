//! One layer's keys and values, as f16 panels for [`add_products`](crate::matmul::float::add_products).
//!
//! Each KV head has all its pages in a row, and a page has its keys and then its values:
//!
//! ```text
//! keys     a panel per 16 positions: a column for each element of the head, a lane for each position
//! values   a panel per 16 elements:  a column for each position, a lane for each element
//! ```

use std::sync::atomic::{AtomicBool, Ordering};

use gruffle_core::{Attention, Error, Limits, PAGE_TOKENS, Result};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::memory::{Buffer, Matrix, lines};
use crate::pool::Pool;
use crate::simd::{LANES, Simd, vectorised};

pub const KEY_PANELS: usize = PAGE_TOKENS / LANES;
/// The least that rounds to an infinite f16.
const BEYOND_F16: f32 = 65520.0;

type Column = [f16; LANES];

/// Holds only finite numbers, so that what a page's last user left counts for nothing at a weight of zero.
pub struct Cache {
    pub shape: Attention,
    pages: usize,
    columns: Buffer<Column>,
}

impl Cache {
    pub fn new(shape: Attention, limits: Limits) -> Result<Self> {
        let pages = limits.pages_of(&shape);
        let columns = Buffer::new(&[shape.kv_heads, pages, page_columns(shape)], "the KV cache")?;
        Ok(Self { shape, pages, columns })
    }

    pub fn memory(&self) -> usize {
        self.columns.bytes()
    }

    /// The key panels and the value panels of a page.
    #[inline]
    pub fn page(&self, kv_head: usize, page: u32) -> (&[Column], &[Column]) {
        let size = page_columns(self.shape);
        let columns = &self.columns[(kv_head * self.pages + page as usize) * size..][..size];
        columns.split_at(KEY_PANELS * self.shape.head_size)
    }

    /// Puts each token's key and value into its row of the cache. Queries are held to the same range as those,
    /// which keeps every score finite.
    pub fn store<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        [q, k, v]: [Matrix; 3],
        cache_rows: &[usize],
    ) -> Result<()> {
        let (shape, out_of_range) = (self.shape, AtomicBool::new(false));
        pool.chunks(&mut self.columns, self.pages * page_columns(shape), |kv_head, pages| {
            for (token, row) in cache_rows.iter().enumerate() {
                let [query, key, value] = [q, k, v].map(|x| {
                    let size = x.width / shape.kv_heads;
                    &x.row(token)[kv_head * size..][..size]
                });
                if !vectorised!(simd, fits(query) && fits(key) && fits(value)) {
                    return out_of_range.store(true, Ordering::Relaxed);
                }
                write(&mut pages[row / PAGE_TOKENS * page_columns(shape)..], row % PAGE_TOKENS, key, value);
            }
        });
        if out_of_range.into_inner() { Err(Error::AttentionRange) } else { Ok(()) }
    }
}

/// For queries that come without keys and values to store.
pub fn check_range<S: Simd>(simd: S, q: Matrix) -> Result<()> {
    vectorised!(simd, fits(q.lines.as_flattened())).then_some(()).ok_or(Error::AttentionRange)
}

fn page_columns(shape: Attention) -> usize {
    KEY_PANELS * shape.head_size + lines(shape.head_size) * PAGE_TOKENS
}

#[inline(always)]
fn fits(numbers: &[f32]) -> bool {
    let mut all = true;
    for x in numbers {
        all &= x.abs() < BEYOND_F16;
    }
    all
}

fn write(page: &mut [Column], slot: usize, key: &[f32], value: &[f32]) {
    let (keys, values) = page.split_at_mut(KEY_PANELS * key.len());
    let panel = &mut keys[slot / LANES * key.len()..][..key.len()];
    for (columns, key) in panel.chunks_mut(LANES).zip(key.chunks(LANES)) {
        let halves = &mut [f16::ZERO; LANES][..key.len()];
        halves.convert_from_f32_slice(key);
        columns.iter_mut().zip(halves).for_each(|(column, half)| column[slot % LANES] = *half);
    }
    for (panel, value) in values.chunks_mut(PAGE_TOKENS).zip(value.chunks(LANES)) {
        panel[slot][..value.len()].convert_from_f32_slice(value);
    }
}
