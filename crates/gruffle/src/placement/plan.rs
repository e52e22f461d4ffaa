//! A finished memory plan, and its figures.

use std::collections::BTreeMap;

use gruffle_core::split::{DeviceId, ExpertCache, OffloadMode, Placement, SplitProgram, Usage};
use gruffle_core::{Attention, Limits, Op, PAGE_TOKENS, Program};

use super::beside::Beside;
use super::machine::Machine;
use crate::options::Device;
use crate::scheduler::Processor;

/// What grows by default leaves one part in so many of the host's free memory to other programs. A KV cache is among
/// that, since cached prefixes fill it in time.
const SPARE_HOST_PARTS: usize = 8;

/// Where a model's parts go, and how much memory they take there. Making a plan loads nothing.
///
/// ```no_run
/// # use gruffle::{MemoryPlan, Model, Options};
/// let plan = MemoryPlan::new(&Model::open("model.gguf")?, &Options::default().context(32_768))?;
/// for part in plan.devices() {
///     println!("{}: {} of {} bytes", part.device, part.total_bytes, part.room_bytes);
/// }
/// # Ok::<(), gruffle::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    /// The program for the plan's context.
    pub(crate) program: Program,
    /// What the back ends allocate for.
    pub(crate) limits: Limits,
    pub(crate) beside: Beside,
    /// Which device has each op, or `None` if the model runs on the CPU alone.
    pub(super) placement: Option<Placement>,
    pub(super) usages: BTreeMap<DeviceId, Usage>,
    pub(super) machine: Machine,
    /// Whether more is offloaded to host memory than the options ask for.
    pub(crate) overflows: bool,
    /// Why the GPUs were passed over, if they were.
    pub(super) refusal: Option<String>,
}

impl MemoryPlan {
    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        self.limits.context
    }

    /// How many requests run at once.
    pub fn sequences(&self) -> usize {
        self.limits.sequences
    }

    /// The most tokens that a step computes.
    pub fn step_tokens(&self) -> usize {
        self.limits.tokens
    }

    /// The bytes of the weights as the file holds them, before a device repacks them.
    pub fn weight_bytes(&self) -> usize {
        self.program.weights().iter().map(|tensor| tensor.data.len()).sum()
    }

    /// The bytes of the KV cache, over all devices.
    pub fn cache_bytes(&self) -> usize {
        cache_bytes(&self.program, self.limits)
    }

    /// The bytes of the recurrent states and their snapshots, over all devices.
    pub fn state_bytes(&self) -> usize {
        state_bytes(&self.program, self.limits)
    }

    /// The first GPU that has work, or else the CPU.
    pub(crate) fn device(&self) -> Device {
        self.device_ids().next().map_or(Device::Cpu, |id| self.device_of(id))
    }

    /// What computes each of the program's ops in decode.
    pub(crate) fn processors(&self) -> Vec<Processor> {
        let mut devices = match &self.placement {
            Some(placement) => placement.devices(&self.program, OffloadMode::OnHost),
            None => vec![DeviceId::Host; self.program.ops().len()],
        };
        if let Some(cache) = self.expert_cache() {
            // A cache is taken to miss half as often as its size suggests, and whole layers stand in for those misses.
            let missing = 1.0 - cache.bytes as f64 / self.usages[&DeviceId::Host].weights as f64;
            let on_host = |layer| (layer as f64) < cache.layers as f64 * missing / 2.0;
            for (value, op) in self.program.ops() {
                if matches!(op, Op::ExpertMatmul { .. }) && self.program.layer_of(value).is_some_and(on_host)
                {
                    devices[value.0] = DeviceId::Host;
                }
            }
        }
        devices.into_iter().map(|id| self.processor_of(id)).collect()
    }

    /// Whether the CPU computes whole layers of experts.
    pub(crate) fn offloads_experts(&self) -> bool {
        self.placement.as_ref().is_some_and(|placement| placement.offload.experts > 0)
    }

    pub(crate) fn expert_cache(&self) -> Option<ExpertCache> {
        self.placement.as_ref()?.expert_cache
    }

    pub(crate) fn processor_of(&self, id: DeviceId) -> Processor {
        let DeviceId::Gpu(index) = id else { return Processor::Cpu };
        match self.machine.gpus[index].target.has {
            has if has.wgmma => Processor::WgmmaGpu,
            has if has.tensor_cores => Processor::TensorCoreGpu,
            _ => Processor::Dp4aGpu,
        }
    }

    /// Whether the plan has weights in host memory that the other has on a GPU. A smaller cache of experts does not
    /// count, since it gives up only the least used.
    pub(super) fn offloads_more_than(&self, other: &Self) -> bool {
        let on_host = |plan: &Self| plan.usages.get(&DeviceId::Host).map_or(0, |usage| usage.weights);
        match (self.expert_cache(), other.expert_cache()) {
            (None, None) => on_host(self) > on_host(other),
            (own, others) => own.is_some() != others.is_some(),
        }
    }

    /// Whether the plan needs more host memory than is free, so that the host would swap.
    pub(super) fn swaps(&self) -> bool {
        self.host_bytes() > self.machine.host.available
    }

    pub(super) fn spares_the_host(&self) -> bool {
        let available = self.machine.host.available;
        self.host_bytes() <= available - available / SPARE_HOST_PARTS
    }

    /// The bytes of host memory, with what is pinned for the GPUs and all that one with unified memory takes.
    pub(super) fn host_bytes(&self) -> usize {
        self.in_host_memory().map(|(_, bytes)| bytes).fold(self.pinned_bytes(), usize::saturating_add)
    }

    pub(super) fn pinned_bytes(&self) -> usize {
        self.usages.values().map(|usage| usage.pinned).sum()
    }

    /// The device that takes the most host memory.
    pub(super) fn largest_in_host_memory(&self) -> DeviceId {
        self.in_host_memory().max_by_key(|&(_, bytes)| bytes).map_or(DeviceId::Host, |(id, _)| id)
    }

    fn in_host_memory(&self) -> impl Iterator<Item = (DeviceId, usize)> {
        let is_apart = |id| matches!(id, DeviceId::Gpu(gpu) if !self.machine.gpus[gpu].is_unified);
        self.usages.iter().filter(move |&(&id, _)| !is_apart(id)).map(|(&id, usage)| (id, usage.total()))
    }

    /// The devices that have work, the host last.
    pub(super) fn device_ids(&self) -> impl Iterator<Item = DeviceId> {
        let gpus = (0..self.machine.gpus.len()).map(DeviceId::Gpu);
        gpus.chain([DeviceId::Host]).filter(|id| self.usages.contains_key(id))
    }

    pub(super) fn device_of(&self, id: DeviceId) -> Device {
        match id {
            DeviceId::Gpu(index) => self.machine.gpus[index].device,
            DeviceId::Host => Device::Cpu,
        }
    }

    /// Whether long steps upload weights from pinned memory.
    pub(crate) fn streams(&self) -> bool {
        self.placement.as_ref().is_some_and(|it| it.streamed > 0 || it.expert_cache.is_some())
    }

    /// The program cut into partitions, or `None` if one device has it all.
    pub(super) fn split(&self) -> Option<SplitProgram> {
        let placement =
            self.placement.as_ref().filter(|it| self.usages.len() > 1 && it.expert_cache.is_none())?;
        Some(SplitProgram::new(&self.program, placement))
    }
}

pub(super) fn cache_bytes(program: &Program, limits: Limits) -> usize {
    let page_bytes = |layer: &Attention| PAGE_TOKENS * layer.position_bytes();
    program.caches().iter().map(|layer| limits.pages_of(layer) * page_bytes(layer)).sum()
}

pub(super) fn state_bytes(program: &Program, limits: Limits) -> usize {
    limits.slots * program.states().iter().sum::<usize>() * size_of::<f32>()
}
