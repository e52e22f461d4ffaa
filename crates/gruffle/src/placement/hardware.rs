//! The devices that a plan is made for, and loading it onto them.

use gruffle_core::Executable;
use gruffle_core::split::{DeviceId, PartitionBackend};
use gruffle_cpu::Cpu;
use gruffle_gpu::target::{MemoryKind, Properties};

use super::gpus::{GpuSearch, OpenGpu};
use super::host::{host_memory, installed_memory};
use super::machine::{GpuBudget, HostMemory, Machine};
use super::plan::MemoryPlan;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::options::{Device, Options, PlacementOverrides};

/// The memory that is left free on any GPU, since what its driver takes is an estimate.
const LEAST_SPARE_BYTES: usize = 256 << 20;
/// A desktop's memory grows, HIP does not count it, and Windows pages an overfull card.
const DESKTOP_SPARE_BYTES: usize = 1 << 30;

type Loaded = Box<dyn Executable>;

/// The open devices.
pub struct Hardware {
    cpu: Cpu,
    gpus: Vec<OpenGpu>,
}

impl MemoryPlan {
    /// Makes the plan by which an engine would load a model now. It opens the devices to learn what they have free.
    ///
    /// Fails with [`Error::OutOfMemory`] if the model does not fit in any way that the options allow.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        let options = options.clone().suited_to(model);
        Ok(Hardware::plan(model, &options, &mut GpuSearch::new(&options)?)?.1)
    }
}

impl Hardware {
    /// Opens the devices and plans for them. Under `auto`, further GPUs are opened only if the first is not enough.
    pub fn plan(model: &Model, options: &Options, search: &mut GpuSearch) -> Result<(Self, MemoryPlan)> {
        let cpu = Cpu::new(options.threads)?;
        let mut hardware = Self { gpus: search.first()?, cpu };
        if options.overrides.tensor_split.is_some() {
            hardware.gpus.extend(search.others());
        }
        let mut plan = hardware.plan_with(model, options);
        let lacks_room = match &plan {
            Ok(plan) => plan.overflows || plan.is_cramped(model, options),
            Err(error) => matches!(error, Error::OutOfMemory(_)),
        };
        if lacks_room {
            let known = hardware.gpus.len();
            hardware.gpus.extend(search.others());
            if hardware.gpus.len() > known {
                plan = hardware.plan_with(model, options);
            }
        }
        Ok((hardware, plan?))
    }

    fn plan_with(&self, model: &Model, options: &Options) -> Result<MemoryPlan> {
        let host = host_memory();
        let budget = |open: &OpenGpu| {
            let mut budget = open.budget(host, &options.overrides);
            budget.room /= self.gpus.iter().filter(|other| other.device == open.device).count();
            budget
        };
        let gpus = self.gpus.iter().map(budget).collect();
        Machine { gpus, cpu: self.cpu, host }.plan(model, options)
    }

    /// Names the devices that have work, in a few words.
    pub fn describe(&self, plan: &MemoryPlan) -> String {
        Vec::from_iter(plan.device_ids().map(|id| self.backend(id).describe())).join(" and ")
    }

    /// Loads the model, and then the [programs beside it](super::beside::Beside::programs).
    ///
    /// Gives `None` if the driver will not pin the memory that streaming takes, as under WSL.
    pub fn load(&self, plan: &MemoryPlan) -> Result<Option<Vec<Loaded>>> {
        let beside = plan.beside.programs();
        if plan.placement.is_none() {
            let all = Vec::from_iter([(&plan.program, plan.limits)].into_iter().chain(beside));
            return Ok(Some(self.cpu.load_together(&all)?));
        }
        let load = |(program, limits)| self.backend(plan.beside.device).load(program, limits);
        match [self.load_model(plan)].into_iter().chain(beside.map(load)).collect() {
            Err(gruffle_core::Error::OutOfMemory { device, .. })
                if device == gruffle_gpu::driver::HOST && plan.streams() =>
            {
                Ok(None)
            }
            loaded => Ok(Some(loaded?)),
        }
    }

    fn load_model(&self, plan: &MemoryPlan) -> gruffle_core::Result<Loaded> {
        let MemoryPlan { program, limits, .. } = plan;
        let first = plan.device_ids().next().expect("some device has the work");
        match (plan.split(), plan.expert_cache(), first) {
            (Some(split), ..) => split.load(|id| self.backend(id), *limits),
            (None, Some(cache), DeviceId::Gpu(index)) => {
                let load_host = || self.cpu.load_experts(program, *limits, cache);
                self.gpus[index].gpu.load_cached(program, *limits, cache, load_host)
            }
            _ => self.backend(first).load(program, *limits),
        }
    }

    fn backend(&self, id: DeviceId) -> &dyn PartitionBackend {
        match id {
            DeviceId::Host => &self.cpu,
            DeviceId::Gpu(index) => &self.gpus[index].gpu,
        }
    }
}

impl OpenGpu {
    fn budget(&self, host: HostMemory, overrides: &PlacementOverrides) -> GpuBudget {
        let Properties { memory, memory_kind, .. } = self.properties;
        // AMD's firmware can set memory aside for the GPU alone, which is certain if that is more than the host sees.
        let is_set_aside = matches!(self.device, Device::Hip(_)) && memory as u64 > installed_memory();
        let is_unified = memory_kind == MemoryKind::Unified && !is_set_aside;
        // For unified memory the driver counts cached files as taken.
        let free = if is_unified { host.available.min(memory) } else { self.capacity };
        let usual_spare =
            if memory_kind == MemoryKind::Dedicated { LEAST_SPARE_BYTES } else { DESKTOP_SPARE_BYTES };
        let spare = overrides.gpu_margin.unwrap_or(usual_spare).max(LEAST_SPARE_BYTES);
        let room = free.saturating_sub(spare).min(overrides.gpu_memory.unwrap_or(usize::MAX));
        GpuBudget { device: self.device, target: self.gpu.target(), room, is_unified, bus: self.gpu.bus() }
    }
}
