//! Plans a cache of experts, for a mixture whose other weights fit one GPU.

use gruffle_core::split::{DeviceId, ExpertCache, HostRates, Placement};
use gruffle_core::{Limits, Mixture};

use super::fit::{Fit, first};
use super::plan::MemoryPlan;
use crate::error::Result;

/// The bytes of weights that a CPU thread reads in a second. A measured rate would let one seed give different texts.
const THREAD_BYTES: f64 = 6e9;
/// The weights that a CPU thread multiplies by in a second, where each expert has only a few tokens.
const THREAD_EXPERT_PRODUCTS: f64 = 20e9;
/// A cached layer is in host memory twice, so no more are cached once the cache holds this share of their experts.
const AMPLE_SHARE: f64 = 2.0 / 3.0;
/// A prompt uploads one layer's experts while it uses another's.
const LEAST_LAYERS: usize = 2;
/// The driver hands out memory in pages of this size, so a cache that shrinks by less may free none.
const PAGE_BYTES: usize = 2 << 20;

impl Fit<'_> {
    /// Gives `None` if the options, the machine or the model rule a cache out, or if it would be too small to pay.
    pub fn with_expert_cache(&self) -> Result<Option<MemoryPlan>> {
        let Some(gpu) = self.caching_gpu() else { return Ok(None) };
        // Sequences give way to the cache only if it cannot otherwise have the size that the options name.
        for &limits in &self.fewer[..if self.asks_for_a_cache() { self.fewer.len() - 1 } else { 0 }] {
            if let Some(plan) = self.with_cached_layers(gpu, limits)?.filter(|plan| !plan.overflows) {
                return Ok(Some(plan));
            }
        }
        self.with_cached_layers(gpu, self.shorter[0])
    }

    /// Caches the fewest layers with which the cache is ample or as large as it may be, or the most that the host holds.
    fn with_cached_layers(&self, gpu: usize, limits: Limits) -> Result<Option<MemoryPlan>> {
        let (all, overrides) = (self.program.layers(), &self.options.overrides);
        let Some(least_bytes) = self.least_cache_bytes() else { return Ok(None) };
        let cache_of = |plan: &MemoryPlan| plan.expert_cache().expect("the plan has a cache");
        let expert_bytes = |cache: ExpertCache| -> usize {
            cache.mixtures(self.program).iter().map(|mixture| mixture.bytes(self.program)).sum()
        };
        let fills_a_cache = |&layers: &usize| expert_bytes(self.empty_cache(gpu, layers)) >= least_bytes;
        let least = (overrides.cpu_experts.max(1)..all).find(fills_a_cache).unwrap_or(all);
        let with = |more| self.with_largest_cache(gpu, least + more, limits);
        let is_enough = |more| {
            let cache = cache_of(&with(more)?);
            let ample = (AMPLE_SHARE * expert_bytes(cache) as f64) as usize;
            let wanted = overrides.expert_cache.map_or(ample, |most| most.min(ample));
            Ok(cache.bytes >= wanted.max(least_bytes) || !with(more + 1)?.spares_the_host())
        };
        let plan = with(first(all - least, is_enough)?)?;
        let cache = cache_of(&plan);
        let is_as_asked = self.asks_for_a_cache()
            && cache.layers == least
            && overrides.expert_cache.is_some_and(|most| cache.bytes >= most.min(expert_bytes(cache)));
        let pays = cache.bytes >= least_bytes && plan.spares_the_host();
        Ok(pays.then_some(MemoryPlan { overflows: !is_as_asked, ..plan }))
    }

    /// The smallest cache that pays, if the model has the usual mixtures.
    fn least_cache_bytes(&self) -> Option<usize> {
        let mixtures = self.program.ops().filter_map(|(value, _)| Mixture::ending_in(self.program, value));
        mixtures.map(|mixture| LEAST_LAYERS * mixture.bytes(self.program)).max()
    }

    /// Whether the options put experts in host memory and name a cache for them, which the machine allows.
    pub fn asks_for_a_cache(&self) -> bool {
        self.options.overrides.cpu_experts > 0 && self.caching_gpu().is_some()
    }

    /// The one GPU that the model may use, if it is to have a cache.
    fn caching_gpu(&self) -> Option<usize> {
        let overrides = &self.options.overrides;
        let is_wanted = match overrides.expert_cache {
            Some(_) => overrides.gpu_layers.is_none_or(|it| it >= self.program.layers()),
            None => overrides.cpu_experts == 0 && overrides.gpu_layers.is_none(),
        };
        let has_share = |&gpu: &usize| self.shares.as_ref().is_none_or(|shares| shares[gpu] > 0.0);
        let [gpu] = Vec::from_iter((0..self.machine.gpus.len()).filter(has_share))[..] else { return None };
        let has_size = overrides.expert_cache.unwrap_or(usize::MAX) >= self.least_cache_bytes()?;
        (is_wanted && self.streams && has_size && self.machine.gpus[gpu].bus.rate() > 0.0).then_some(gpu)
    }

    /// The plan whose cache has all the room that the GPU has left, which may be none.
    fn with_largest_cache(&self, gpu: usize, layers: usize, limits: Limits) -> Result<MemoryPlan> {
        let mut gpu_layers = vec![0; self.machine.gpus.len()];
        gpu_layers[gpu] = self.program.layers();
        let with = |bytes| {
            let expert_cache = Some(ExpertCache { bytes, ..self.empty_cache(gpu, layers) });
            let placement =
                Placement { gpu_layers: gpu_layers.clone(), expert_cache, ..Placement::default() };
            self.measure(placement, limits)
        };
        let room = self.machine.gpus[gpu].room;
        let taken = |plan: &MemoryPlan| plan.usages[&DeviceId::Gpu(gpu)].total();
        let empty = with(0)?;
        let most = self.options.overrides.expert_cache.unwrap_or(usize::MAX);
        let mut bytes = room.saturating_sub(taken(&empty)).min(most).min(empty.pinned_bytes());
        loop {
            // The driver rounds each of the cache's allocations up.
            let plan = with(bytes)?;
            match taken(&plan).saturating_sub(room) {
                excess if excess == 0 || bytes == 0 => return Ok(plan),
                excess => bytes = bytes.saturating_sub(excess.max(PAGE_BYTES)),
            }
        }
    }

    fn empty_cache(&self, gpu: usize, layers: usize) -> ExpertCache {
        let threads = self.machine.cpu.threads() as f64;
        let rates = HostRates {
            bus_bytes: self.machine.gpus[gpu].bus.rate() as u64,
            read_bytes: (THREAD_BYTES * threads) as u64,
            products: (THREAD_EXPERT_PRODUCTS * threads) as u64,
        };
        ExpertCache { layers, bytes: 0, rates }
    }
}
