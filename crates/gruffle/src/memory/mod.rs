//! The memory plan: what goes where, decided before anything is loaded.
//!
//! [`Machine::plan`] is a pure function of the model, the options and the room on each device. It sizes a share by
//! running its back end's own allocation code, so the plan cannot drift from what loading does.

mod fit;
mod hardware;
mod report;
#[cfg(test)]
mod tests;
mod wishes;

use std::collections::BTreeMap;

use gruffle_core::split::{DeviceId, Partition, PartitionBackend, Placement, SplitProgram, Usage};
use gruffle_core::{Limits, Program};
use gruffle_cpu::Cpu;
use gruffle_gpu::Target;

pub(crate) use hardware::Hardware;
pub use report::{Bytes, DevicePlan};
pub(crate) use wishes::Wishes;

use crate::{Device, Error, Model, Options, Result};
use fit::Fit;

/// A GPU, as far as a plan depends on it.
#[derive(Clone, Debug)]
pub(crate) struct Card {
    pub device: Device,
    pub target: Target,
    /// The most bytes to take.
    pub room: usize,
    /// The bytes that the host can send it in a second.
    pub bus_rate: f64,
}

/// Bytes of host memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostMemory {
    /// What can be had without swapping.
    pub available: usize,
    /// What could be had at all.
    pub most: usize,
}

/// All that a plan knows of the machine.
#[derive(Clone, Debug)]
pub(crate) struct Machine {
    pub cards: Vec<Card>,
    pub cpu: Cpu,
    pub host: HostMemory,
}

/// Where a model's parts go, and what they take there.
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    /// The program for the plan's context.
    pub program: Program,
    /// What the back ends allocate for.
    pub limits: Limits,
    /// None on the CPU alone.
    placement: Option<Placement>,
    usages: BTreeMap<DeviceId, Usage>,
    machine: Machine,
    /// Whether more stays in host memory than the options ask for.
    pub(crate) overflows: bool,
    /// Why the GPUs were passed over, if they were.
    refusal: Option<String>,
}

impl Machine {
    /// Fails with [`Error::OutOfMemory`] if the model does not fit in any way that the options allow.
    pub fn plan(&self, model: &Model, options: &Options) -> Result<MemoryPlan> {
        let (program, trained) = (options.program(model)?, model.trained_context());
        let fit = Fit::new(self, &program, options, trained)?;
        let plan = match (!self.cards.is_empty()).then(|| fit.plan()) {
            None => self.on_the_cpu(&program, options, trained)?,
            // A GPU that nobody asked for must not keep a model from running.
            Some(Err(Error::OutOfMemory(why))) if !options.demand_a_gpu() => MemoryPlan {
                overflows: true,
                refusal: Some(why),
                ..self.on_the_cpu(&program, options, trained)?
            },
            Some(plan) => plan?,
        };
        if plan.host_bytes() > self.host.most {
            let (needed, most) = (Bytes(plan.host_bytes()), Bytes(self.host.most));
            let (detail, remedies) =
                (plan.breakdown(DeviceId::Host), plan.remedies(DeviceId::Host).join(", or "));
            return Err(Error::OutOfMemory(format!(
                "the model needs {needed} of host memory ({detail}), and the machine has {most}: try {remedies}"
            )));
        }
        Ok(plan)
    }

    fn on_the_cpu(&self, program: &Program, options: &Options, trained: usize) -> Result<MemoryPlan> {
        let limits = options.limits_for(program, trained, Device::Cpu)?;
        let usages = [(DeviceId::Host, self.cpu.usage(&Partition::whole(program), limits)?)].into();
        let (program, machine) = (program.clone(), self.clone());
        Ok(MemoryPlan { program, limits, placement: None, usages, machine, overflows: false, refusal: None })
    }

    /// Whether the model fits with no more in host memory than the options ask for, and without swapping.
    fn holds(&self, model: &Model, options: &Options) -> Result<bool> {
        let (program, trained) = (options.program(model)?, model.trained_context());
        let plan = match self.cards.is_empty() {
            true => Some(self.on_the_cpu(&program, options, trained)?),
            false => Fit::new(self, &program, options, trained)?.without_overflow()?,
        };
        Ok(plan.is_some_and(|plan| !plan.swaps()))
    }
}

impl MemoryPlan {
    /// The plan by which an engine would load a model now. It opens the devices to learn what they have free.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        Ok(Hardware::plan(model, options)?.1)
    }

    /// The longest context, up to the trained one, with which none of these devices overflows. None if none will do.
    pub fn longest_context(&self, model: &Model, options: &Options) -> Option<usize> {
        const UNIT: usize = 256;
        let context = |units: usize| (units * UNIT).min(model.trained_context());
        let overflows = |index: usize| {
            Ok(!self.machine.holds(model, &options.clone().context(context(index + 1))).unwrap_or(false))
        };
        let fitting = fit::first(model.trained_context().div_ceil(UNIT), overflows).ok()?;
        (fitting > 0).then(|| context(fitting))
    }

    /// The first GPU that has work, or else the CPU.
    pub(crate) fn device(&self) -> Device {
        self.homes().next().map_or(Device::Cpu, |home| self.device_of(home))
    }

    /// Whether the host lacks the free memory, though not the swap space.
    pub(crate) fn swaps(&self) -> bool {
        self.host_bytes() > self.machine.host.available
    }

    fn host_bytes(&self) -> usize {
        let own = self.usages.get(&DeviceId::Host).map_or(0, Usage::total);
        self.usages.values().map(|usage| usage.pinned).fold(own, usize::saturating_add)
    }

    /// The devices that have work, the host last.
    fn homes(&self) -> impl Iterator<Item = DeviceId> {
        let gpus = (0..self.machine.cards.len()).map(DeviceId::Gpu);
        gpus.chain([DeviceId::Host]).filter(|home| self.usages.contains_key(home))
    }

    fn device_of(&self, home: DeviceId) -> Device {
        if let DeviceId::Gpu(index) = home { self.machine.cards[index].device } else { Device::Cpu }
    }

    /// How many of the first layers stream whatever they keep in host memory.
    fn streamed(&self) -> usize {
        self.placement.as_ref().map_or(0, |placement| placement.streamed)
    }

    /// None if one device has it all.
    fn split(&self) -> Option<SplitProgram> {
        let placement = self.placement.as_ref().filter(|_| self.usages.len() > 1)?;
        Some(SplitProgram::new(&self.program, placement))
    }
}
