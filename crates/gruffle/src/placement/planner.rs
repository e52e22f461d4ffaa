//! Makes a memory plan: on the GPUs if they are of use, and else on the CPU alone.

use gruffle_core::Program;
use gruffle_core::split::{DeviceId, Partition, PartitionBackend};

use super::beside::Beside;
use super::drafting::with_drafts;
use super::fit::Fit;
use super::limits::{limits_for, program_for};
use super::machine::Machine;
use super::plan::MemoryPlan;
use super::report::Bytes;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::options::{Device, Options};

impl Machine {
    /// Plans for the context that the options name.
    pub(super) fn plan_as_given(&self, model: &Model, options: &Options) -> Result<MemoryPlan> {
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
            let largest = plan.largest_in_host_memory();
            let (detail, remedies) = (plan.breakdown(largest), plan.remedies(largest).join(", or "));
            return Err(Error::OutOfMemory(format!(
                "the model needs {needed} of host memory ({detail}), and the machine has {total}: try {remedies}"
            )));
        }
        Ok(plan)
    }

    fn on_the_cpu(&self, program: &Program, options: &Options, trained: usize) -> Result<MemoryPlan> {
        let limits = limits_for(options, program, trained, Device::Cpu)?;
        let limits = with_drafts(limits, options);
        let mut usage = self.cpu.usage(&Partition::whole(program), limits)?;
        let beside = Beside::new(options, limits, DeviceId::Host)?;
        for (program, limits) in beside.programs() {
            usage += self.cpu.usage(&Partition::whole(program), limits)?;
        }
        Ok(MemoryPlan {
            program: program.clone(),
            limits,
            beside,
            placement: None,
            usages: [(DeviceId::Host, usage)].into(),
            machine: self.clone(),
            overflows: false,
            refusal: None,
        })
    }

    /// The plan that has no more in host memory than the options ask for and does not swap, if there is one.
    pub(super) fn fit(&self, model: &Model, options: &Options) -> Option<MemoryPlan> {
        let program = program_for(options, model).ok()?;
        let trained = model.trained_context();
        let fit = Fit::new(self, &program, options, trained).ok()?;
        let plan = match self.gpus.is_empty() {
            true => self.on_the_cpu(&program, options, trained).ok()?,
            false => fit.as_asked().ok()??,
        };
        (!plan.swaps()).then_some(plan)
    }
}
