//! The memory of a cache of experts. Mixtures whose experts have the same sizes share a pool of slots.

use std::sync::Arc;

use gruffle_core::{Limits, Result};

use super::resident::ResidentWeights;
use super::staging::QUEUE_DEPTH;
use crate::driver::{Address, Allocator, Fill, Pinned, Purpose};
use crate::heuristics::expert_cache::{PoolDemand, pool_slots};
use crate::launch::expert_cache::{CacheSizes, CacheWorkspace};
use crate::plan::{CachedMixture, FusionPlan};

/// How one matrix of an expert gets into a slot.
#[derive(Clone, Copy, Debug)]
pub struct ExpertCopy {
    /// The first expert's matrix, in pinned memory.
    pub from: Address,
    /// The matrix in slot 0, on the device.
    pub to: Address,
    pub bytes: usize,
}

/// Where one mixture's experts can go.
#[derive(Clone, Debug)]
pub struct MixtureSlots {
    pub pool: usize,
    pub copies: Vec<ExpertCopy>,
}

#[derive(Clone, Debug)]
pub struct CacheLayout {
    /// The slots of each pool, without the one that holds zeros.
    pub pools: Vec<usize>,
    pub mixtures: Vec<MixtureSlots>,
    pub workspace: CacheWorkspace,
    /// The table on its way to the device, for each place in the queue of steps.
    pub tables: [Pinned; QUEUE_DEPTH],
    /// The counts that a step leaves, for each place in the queue.
    pub uses: [Pinned; QUEUE_DEPTH],
}

impl CacheLayout {
    /// Allocates the plan's cache if it has one, and points the cached matrices' kernels at its pools.
    pub fn allocate(
        plan: &FusionPlan,
        limits: &Limits,
        weights: &mut ResidentWeights,
        allocator: &mut dyn Allocator,
    ) -> Result<Option<Self>> {
        let Some(cache) = plan.expert_cache.filter(|_| !plan.cached.is_empty()) else { return Ok(None) };
        let mut sizes =
            CacheSizes { mixtures: plan.cached.len(), tokens: limits.tokens, ..CacheSizes::default() };
        let mut demands: Vec<PoolDemand> = Vec::new();
        let mut pool_of = Vec::new();
        for CachedMixture { mixture, nodes } in &plan.cached {
            let count = mixture.experts.count;
            sizes.experts = count.max(sizes.experts);
            sizes.top_k = mixture.experts.chosen.max(sizes.top_k);
            sizes.width = plan.program.width(mixture.x).max(sizes.width);
            let matrices = nodes.iter().filter_map(|node| weights.matrices.get(node));
            let matrix_bytes = Vec::from_iter(matrices.map(|matrix| matrix.bytes / count));
            let pool = demands.iter().position(|it| it.matrix_bytes == matrix_bytes).unwrap_or_else(|| {
                demands.push(PoolDemand { matrix_bytes, experts: 0, largest_mixture: 0 });
                demands.len() - 1
            });
            demands[pool].experts += count;
            demands[pool].largest_mixture = count.max(demands[pool].largest_mixture);
            pool_of.push(pool);
        }

        let pools = pool_slots(&demands, cache.bytes);
        let mut starts = Vec::new();
        for (demand, slots) in demands.iter().zip(&pools) {
            let allocate =
                |bytes| allocator.allocate(Purpose::CachedExperts, (1 + slots) * bytes, Fill::Zeros);
            starts.push(demand.matrix_bytes.iter().map(allocate).collect::<Result<Vec<_>>>()?);
        }
        let mut mixtures = Vec::new();
        for (CachedMixture { mixture, nodes }, pool) in plan.cached.iter().zip(pool_of) {
            let matrices = weights.matrices.iter_mut().filter(|(node, _)| nodes.contains(node));
            let copies = matrices.zip(&starts[pool]).map(|((_, matrix), &to)| {
                let matrix = Arc::get_mut(matrix).expect("a head shares no experts with the model");
                matrix.args.slabs = to;
                ExpertCopy { from: matrix.storage, to, bytes: matrix.bytes / mixture.experts.count }
            });
            mixtures.push(MixtureSlots { pool, copies: copies.collect() });
        }

        let workspace = CacheWorkspace::allocate(sizes, allocator)?;
        let mut words = |count| Pinned::allocate(allocator, CacheWorkspace::WHAT, count * size_of::<u32>());
        let entries = workspace.entries();
        let tables = [words(entries)?, words(entries)?];
        Ok(Some(Self {
            pools,
            mixtures,
            workspace,
            tables,
            uses: [words(entries + 1)?, words(entries + 1)?],
        }))
    }
}
