//! One partition of a split program on the GPU, and passing its values to and from the host.
//!
//! Kernels read what a segment receives from pinned memory, and write what it sends there. So a segment is one graph
//! and one wait.

use gruffle_core::split::{Runner, SplitStep, Transfers};
use gruffle_core::{Executable, Outputs, Result};

use super::executable::{GpuExecutable, OpenStep};
use crate::memory::transfer_ranges;

pub struct GpuRunner {
    executable: GpuExecutable,
    open: Option<OpenStep>,
}

impl GpuRunner {
    pub fn new(executable: GpuExecutable) -> Self {
        Self { executable, open: None }
    }
}

impl Runner for GpuRunner {
    fn begin(&mut self, step: &SplitStep) -> Result<()> {
        if self.open.take().is_some() {
            self.executable.wait()?;
        }
        self.open = Some(self.executable.begin(step.batch(), step.mode())?);
        Ok(())
    }

    fn run(&mut self, step: &SplitStep, index: usize, transfers: &mut Transfers) -> Result<()> {
        let open = self.open.as_ref().expect("a step has begun");
        let buffers = self.executable.layout.transfers;
        let plan = &self.executable.plan;
        for (value, range) in
            transfer_ranges(&plan.program, open.padded_rows, &plan.segments(step.mode())[index].receives)
        {
            let floats = transfers.receive(value);
            // SAFETY: the last segment was waited for.
            let (rows, padding) = unsafe { buffers.received.as_slice() }[range].split_at_mut(floats.len());
            rows.copy_from_slice(floats);
            padding.fill(0.0);
        }
        self.executable.launch(open, index)?;
        self.executable.wait()?;

        let plan = &self.executable.plan;
        let rows = step.batch().row_counts();
        for (value, range) in
            transfer_ranges(&plan.program, open.padded_rows, &plan.segments(step.mode())[index].sends)
        {
            let count = rows.of(plan.program.rows(value)) * plan.program.width(value);
            // SAFETY: this segment has just been waited for.
            let padded: &[f32] = &unsafe { buffers.sent.as_slice() }[range];
            transfers.send(value).extend_from_slice(&padded[..count]);
        }
        Ok(())
    }

    fn finish(&mut self, step: &SplitStep) -> Result<Option<Outputs>> {
        self.executable.end(step.batch(), self.open.take().expect("a step has begun"))?;
        let outputs = self.executable.collect()?;
        Ok(self.executable.plan.has_logits().then_some(outputs))
    }

    fn memory(&self) -> usize {
        self.executable.memory()
    }
}
