//! Chooses how many sequences a decode step takes.
//!
//! A GEMM's time rises in steps, so a few tokens past a tile's end cost more than they bring. All sequences then
//! generate faster if those few take turns to wait. Attention costs each token the same in any step, so it does not count.

use std::collections::HashMap;

use super::gemm::{GemmConfig, GemmShape};
use crate::target::Target;
use crate::target::constants::STRIP;

/// What a matmul takes besides its GEMM: the conversion of its input, and the gaps between kernels.
const FIXED_CLOCKS: usize = 8000;
/// The bytes that an H100 reads from DRAM in a clock, for each SM. No step is quicker than reading its weights.
const DRAM_BYTES: usize = 14;
/// The cost model is rough, so a smaller step must be this many times as efficient.
const LEAST_GAIN: f64 = 1.04;

/// For each count of sequences, the size of step that generates the most tokens in a given time.
#[derive(Debug, Default)]
pub struct BatchSizes(Vec<usize>);

impl BatchSizes {
    /// `gemms` gives the GEMMs of a step of so many sequences, with any padding.
    pub fn new(sequences: usize, gemms: impl Fn(usize) -> Vec<GemmShape>, target: &Target) -> Self {
        // Other GPUs are mostly bound by DRAM at these sizes, where a smaller step would save nothing.
        if !target.has.wgmma {
            return Self::default();
        }
        let mut known = HashMap::new();
        let mut clocks = |shape: GemmShape| {
            *known.entry(shape).or_insert_with(|| {
                let bytes = shape.rows.div_ceil(STRIP) * shape.k_blocks * shape.slab_bytes;
                let reading = bytes / (DRAM_BYTES * target.sm_count);
                FIXED_CLOCKS + GemmConfig::choose(shape, target).clocks(shape, target).max(reading)
            })
        };
        let (mut best, mut best_cost) = (0, f64::MAX);
        let size = |count: usize| {
            let cost = gemms(count).into_iter().map(&mut clocks).sum::<usize>() as f64 / count as f64;
            if cost <= best_cost {
                (best, best_cost) = (count, cost);
            }
            if cost > LEAST_GAIN * best_cost { best } else { count }
        };
        Self((1..=sequences).map(size).collect())
    }

    /// How many of so many sequences a step should take.
    pub fn of(&self, ready: usize) -> usize {
        ready.checked_sub(1).and_then(|index| self.0.get(index).copied()).unwrap_or(ready)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::{H100, Tier};

    fn sizes_for_8b(slab_bytes: usize, target: &Target) -> BatchSizes {
        let layer = [(6144, 32), (4096, 32), (28672, 32), (4096, 112)];
        let gemms = |tokens| layer.map(|(rows, k_blocks)| GemmShape { rows, k_blocks, tokens, slab_bytes });
        BatchSizes::new(256, |tokens| gemms(tokens).into(), target)
    }

    #[test]
    fn a_step_that_is_bound_by_dram_takes_all_sequences() {
        let in_f16 = sizes_for_8b(4096, &H100);
        assert_eq!([33, 65, 75, 97].map(|it| in_f16.of(it)), [33, 65, 75, 97]);
        let geforce = sizes_for_8b(1184, &Target::new(Tier::Mma, 128));
        assert!((1..=256).all(|it| geforce.of(it) == it));
    }

    #[test]
    fn a_step_of_an_8b_model_stops_at_a_tiles_end_until_the_next_tile_pays() {
        let sizes = sizes_for_8b(1184, &H100);
        assert_eq!([0, 1, 8, 64, 90, 128, 170, 300].map(|it| sizes.of(it)), [0, 1, 8, 64, 90, 128, 170, 300]);
        assert_eq!([65, 75, 129, 150].map(|it| sizes.of(it)), [64, 64, 128, 128]);
    }
}
