//! The devices that a plan is made for, and loading it onto them.

use gruffle_core::Executable;
use gruffle_core::split::{DeviceId, PartitionBackend};
use gruffle_cpu::Cpu;
use gruffle_gpu::Gpu;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::{Card, HostMemory, Machine, MemoryPlan};
use crate::device::Gpus;
use crate::{Device, Error, Model, Options, Result};

/// Left free on each GPU, for a desktop that grows.
const SPARE_BYTES: usize = 256 << 20;

/// The open devices.
pub struct Hardware {
    cpu: Cpu,
    gpus: Vec<(Device, Gpu)>,
}

impl Hardware {
    /// Under `auto`, further GPUs are opened only if the first is not enough.
    pub fn plan(model: &Model, options: &Options) -> Result<(Self, MemoryPlan)> {
        let (mut search, cpu) = (Gpus::new(options)?, Cpu::new(options.threads)?);
        let mut hardware = Self { gpus: search.first()?, cpu };
        if options.wishes.tensor_split.is_some() {
            hardware.gpus.extend(search.others());
        }
        let mut plan = hardware.plan_with(model, options);
        if matches!(plan, Err(Error::OutOfMemory(_)) | Ok(MemoryPlan { overflows: true, .. })) {
            let known = hardware.gpus.len();
            hardware.gpus.extend(search.others());
            if hardware.gpus.len() > known {
                plan = hardware.plan_with(model, options);
            }
        }
        Ok((hardware, plan?))
    }

    fn plan_with(&self, model: &Model, options: &Options) -> Result<MemoryPlan> {
        let card = |(device, gpu): &(Device, Gpu)| {
            let room = gpu
                .capacity()?
                .saturating_sub(SPARE_BYTES)
                .min(options.wishes.gpu_memory.unwrap_or(usize::MAX));
            let mentions = self.gpus.iter().filter(|(other, _)| other == device).count();
            Ok(Card {
                device: *device,
                target: gpu.target(),
                room: room / mentions,
                bus_rate: gpu.bus_rate()?,
            })
        };
        let cards = self.gpus.iter().map(card).collect::<Result<_>>()?;
        Machine { cards, cpu: self.cpu, host: host_memory() }.plan(model, options)
    }

    /// The devices that have work, in a few words.
    pub fn describe(&self, plan: &MemoryPlan) -> String {
        Vec::from_iter(plan.homes().map(|home| self.backend(home).describe())).join(" and ")
    }

    pub fn load(&self, plan: &MemoryPlan) -> Result<Box<dyn Executable>> {
        let loaded = match plan.split() {
            Some(split) => split.load(|home| self.backend(home), plan.limits),
            None => {
                let only = plan.homes().next().expect("some device has the work");
                self.backend(only).load(&plan.program, plan.limits)
            }
        };
        loaded.map_err(|error| match &error {
            gruffle_core::Error::OutOfMemory { device, .. }
                if device == gruffle_gpu::driver::HOST && plan.streamed() > 0 =>
            {
                Error::OutOfMemory(format!("{error}: with --no-op-offload, it needs little pinned memory"))
            }
            _ => error.into(),
        })
    }

    fn backend(&self, home: DeviceId) -> &dyn PartitionBackend {
        match home {
            DeviceId::Host => &self.cpu,
            DeviceId::Gpu(index) => &self.gpus[index].1,
        }
    }
}

/// Within any container's limit. A system that does not tell is taken to have enough.
fn host_memory() -> HostMemory {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    let (mut available, mut total) = (system.available_memory(), system.total_memory());
    if let Some(limits) = system.cgroup_limits().filter(|limits| limits.total_memory < total) {
        // Its own figure of free memory counts cached files as taken.
        (available, total) =
            (available.min(limits.total_memory.saturating_sub(limits.rss)), limits.total_memory);
    }
    let known = |bytes: u64| usize::try_from(bytes).ok().filter(|_| total > 0).unwrap_or(usize::MAX);
    HostMemory { available: known(available), most: known(total + system.total_swap()) }
}
