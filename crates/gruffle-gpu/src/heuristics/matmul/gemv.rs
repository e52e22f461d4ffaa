//! Chooses how the warps of a GEMV's block share its strips. A block keeps all of x in shared memory.

use gruffle_core::{Error, Result};

use super::slab::STAGE_BARRIER_BYTES;
use crate::target::Target;
use crate::target::constants::{
    BLOCK_K, CREW, GEMV_ROUND_STRIPS, INT8_GEMV_BATCH_SLABS, INT8_GEMV_MAX_SPLIT_K, STRIP,
};

/// A block of the GEMV that streams its weights by TMA: see `kernels/matmul/wgmma/gemv.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WgmmaGemvConfig {
    /// The consumer warps, which split K between them.
    pub warps: usize,
    /// With two, the next kernel's block can fill its pipeline beside this one.
    pub blocks_per_sm: usize,
}

impl WgmmaGemvConfig {
    /// The shared memory that each K block of x takes.
    pub const X_BLOCK_BYTES: usize = 272;

    /// The configuration with the most warps that still has a pipeline of three stages, and its number of stages.
    pub fn choose(k_blocks: usize, slab_bytes: usize, target: &Target) -> Result<(Self, usize)> {
        let candidates =
            [(16, 2), (8, 2), (4, 2), (8, 1), (4, 1)].into_iter().map(|(warps, blocks_per_sm)| {
                let config = Self { warps, blocks_per_sm };
                let taken = config.partials_bytes(target) + k_blocks * Self::X_BLOCK_BYTES;
                let pipeline_bytes = target.shared_bytes_each(blocks_per_sm).saturating_sub(taken);
                (config, pipeline_bytes / (warps * slab_bytes + STAGE_BARRIER_BYTES))
            });
        candidates.into_iter().find(|&(_, stages)| stages >= 3).ok_or_else(|| too_long(k_blocks))
    }

    /// The shared memory in which the warps leave their partial sums.
    pub fn partials_bytes(self, target: &Target) -> usize {
        (self.warps * GEMV_ROUND_STRIPS * STRIP + target.lanes) * size_of::<f32>()
    }
}

/// A block of the GEMV that multiplies by int8 activations: see `kernels/matmul/int8/gemv.cuh`.
#[derive(Clone, Copy, Debug)]
pub struct Int8GemvConfig {
    /// The warps that share one strip.
    pub split_k: usize,
}

impl Int8GemvConfig {
    /// The shared memory that each K block of x takes.
    pub const X_BLOCK_BYTES: usize = 192;
    /// The shared memory in which the warps leave their partial sums.
    pub const PARTIALS_BYTES: usize = INT8_GEMV_MAX_SPLIT_K * GEMV_ROUND_STRIPS * STRIP * size_of::<f32>();

    /// A block's dynamic shared memory, which leaves room for the static array of its reduction.
    pub fn shared_bytes(target: &Target) -> usize {
        target.shared_bytes - 128
    }

    /// The smallest split-K that gives no warp more batches of slabs than it must have.
    pub fn choose(k_blocks: usize, target: &Target) -> Result<Self> {
        let batch = INT8_GEMV_BATCH_SLABS * target.lanes / CREW;
        let batches = k_blocks.div_ceil(batch);
        if Self::PARTIALS_BYTES + batches * batch * Self::X_BLOCK_BYTES > Self::shared_bytes(target) {
            return Err(too_long(k_blocks));
        }
        Ok(Self { split_k: batches.div_ceil(batches.div_ceil(INT8_GEMV_MAX_SPLIT_K)) })
    }
}

fn too_long(k_blocks: usize) -> Error {
    Error::Unsupported(format!("rows of {} weights are too long for the GPU", k_blocks * BLOCK_K))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::{H100, Tier};

    #[test]
    fn rows_too_long_for_shared_memory_are_refused() {
        let usual = WgmmaGemvConfig { warps: 16, blocks_per_sm: 2 };
        assert_eq!(WgmmaGemvConfig::choose(32, 1184, &H100).unwrap(), (usual, 5));
        assert_eq!(WgmmaGemvConfig::choose(416, 4096, &H100).unwrap().0.blocks_per_sm, 1);
        assert!(WgmmaGemvConfig::choose(1024, 1184, &H100).unwrap_err().to_string().contains("131072"));

        let pascal = Target::new(Tier::Dp4a, 20);
        let split_k = |k_blocks| Int8GemvConfig::choose(k_blocks, &pascal).unwrap().split_k;
        assert_eq!([1, 5, 32, 112, 224].map(split_k), [1, 2, 8, 7, 8]);
        assert!(Int8GemvConfig::choose(416, &pascal).unwrap_err().to_string().contains("53248"));
    }
}
