//! Makes a memory plan: on the GPUs if they are of use, and else on the CPU alone.

use gruffle_core::Program;
use gruffle_core::split::{DeviceId, Partition, PartitionBackend};

use super::fit::{self, Fit};
use super::limits::{limits_for, program_for};
use super::machine::Machine;
use super::plan::MemoryPlan;
use super::report::Bytes;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::options::{Device, Options};

impl Machine {
    /// Plans a model for this machine. Fails with [`Error::OutOfMemory`] if it does not fit in any way that the
    /// options allow.
    pub fn plan(&self, model: &Model, options: &Options) -> Result<MemoryPlan> {
        let program = program_for(options, model)?;
        let trained = model.trained_context();
        let fit = Fit::new(self, &program, options, trained)?;
        let plan = match (!self.gpus.is_empty()).then(|| fit.plan()) {
            None => self.on_the_cpu(&program, options, trained)?,
            // A GPU that nobody asked for must not keep a model from running.
            Some(Err(Error::OutOfMemory(why))) if !options.demand_a_gpu() => MemoryPlan {
                overflows: true,
                refusal: Some(why),
                ..self.on_the_cpu(&program, options, trained)?
            },
            Some(plan) => plan?,
        };
        if plan.host_bytes() > self.host.total {
            let (needed, total) = (Bytes(plan.host_bytes()), Bytes(self.host.total));
            let detail = plan.breakdown(DeviceId::Host);
            let remedies = plan.remedies(DeviceId::Host).join(", or ");
            return Err(Error::OutOfMemory(format!(
                "the model needs {needed} of host memory ({detail}), and the machine has {total}: try {remedies}"
            )));
        }
        Ok(plan)
    }

    fn on_the_cpu(&self, program: &Program, options: &Options, trained: usize) -> Result<MemoryPlan> {
        let limits = limits_for(options, program, trained, Device::Cpu)?;
        let usages = [(DeviceId::Host, self.cpu.usage(&Partition::whole(program), limits)?)].into();
        Ok(MemoryPlan {
            program: program.clone(),
            limits,
            placement: None,
            usages,
            machine: self.clone(),
            overflows: false,
            refusal: None,
        })
    }

    /// Whether the model fits with no more in host memory than the options ask for, and without swapping.
    fn holds(&self, model: &Model, options: &Options) -> Result<bool> {
        let program = program_for(options, model)?;
        let trained = model.trained_context();
        let plan = match self.gpus.is_empty() {
            true => Some(self.on_the_cpu(&program, options, trained)?),
            false => Fit::new(self, &program, options, trained)?.without_overflow()?,
        };
        Ok(plan.is_some_and(|plan| !plan.swaps()))
    }
}

impl MemoryPlan {
    /// Finds the longest context, up to the trained one, that fits the plan's devices with no more in host memory
    /// than the options ask for. It is a multiple of 256 or the trained context, and `None` if no context fits.
    pub fn longest_context(&self, model: &Model, options: &Options) -> Option<usize> {
        const UNIT: usize = 256;
        let context = |units: usize| (units * UNIT).min(model.trained_context());
        let overflows = |index: usize| {
            Ok(!self.machine.holds(model, &options.clone().context(context(index + 1))).unwrap_or(false))
        };
        let fitting = fit::first(model.trained_context().div_ceil(UNIT), overflows).ok()?;
        (fitting > 0).then(|| context(fitting))
    }
}
