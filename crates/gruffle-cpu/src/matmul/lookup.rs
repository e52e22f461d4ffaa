//! Reading a row back out of its panel, so that tied embeddings are held only once.

use gruffle_core::formats::{Block, dequantize};
use gruffle_core::with_block;

use super::indexed;
use super::layout::{Bundle, PackedKBlock};
use super::tiling::{BLOCK_K, KBlock, QUADS};
use super::weights::Panels;
use crate::simd::{LANES, Simd, vectorised};

impl Panels<'_> {
    pub fn widen_row<S: Simd>(&self, simd: S, index: usize, row: &mut [f32]) {
        let (panel, lane) = (self.get(index / LANES), index % LANES);
        if let Some(format) = indexed::Format::of(simd, self.kind) {
            return format.widen_row(panel, lane, row);
        }
        with_block!(self.kind, B => widen_blocks::<S, B>(simd, panel, lane, row), _ => {
            let numbers = panel.chunks_exact(self.kind.block_bytes()).skip(lane).step_by(LANES);
            dequantize(self.kind, &numbers.flatten().copied().collect::<Vec<_>>(), row)
        })
    }
}

fn widen_blocks<S: Simd, B: Block>(simd: S, panel: &[u8], lane: usize, row: &mut [f32]) {
    vectorised!(simd, {
        for (index, numbers) in row.as_chunks_mut::<BLOCK_K>().0.iter_mut().enumerate() {
            let bundle = Bundle::<S, B>::read(
                simd,
                &panel[index / Bundle::<S, B>::K_BLOCKS * Bundle::<S, B>::BYTES..],
            );
            let k_block = bundle.k_block(index % Bundle::<S, B>::K_BLOCKS);
            for quad in 0..QUADS {
                let codes = simd.store_bytes(k_block.codes(simd, quad));
                let group = 4 * quad / B::GROUP;
                let step = simd.store(k_block.step(simd, group))[lane];
                let offset = simd.store(k_block.offset(simd, group))[lane];
                for (number, &code) in numbers[4 * quad..][..4].iter_mut().zip(&codes[4 * lane..]) {
                    *number = match PackedKBlock::<S, B>::HAS_OFFSETS {
                        true => step * f32::from(code) + offset,
                        false => step * f32::from(code.cast_signed()),
                    };
                }
            }
        }
    })
}
