//! The CPU's partition of a split program.

use gruffle_core::host::sample_outputs;
use gruffle_core::split::{Partition, Runner, SplitStep, Transfers};
use gruffle_core::{Op, Outputs, Result};

use crate::interpreter::Interpreter;
use crate::simd::Simd;

pub struct CpuRunner<S> {
    pub interpreter: Interpreter<S>,
    pub partition: Partition,
}

impl<S: Simd> Runner for CpuRunner<S> {
    fn begin(&mut self, step: &SplitStep) -> Result<()> {
        self.interpreter.begin(step.batch());
        Ok(())
    }

    fn run(&mut self, step: &SplitStep, segment: usize, transfers: &mut Transfers) -> Result<()> {
        let segment = &self.partition.segments(step.mode())[segment];
        self.interpreter.run(&self.partition.program, step.batch(), step.tokens(), segment, transfers)
    }

    fn finish(&mut self, step: &SplitStep) -> Result<Option<Outputs>> {
        let (program, batch, tokens) = (&self.partition.program, step.batch(), step.tokens());
        let has_logits = program.op(program.result()) != Op::Elsewhere;
        has_logits
            .then(|| {
                sample_outputs(
                    program,
                    batch,
                    tokens,
                    self.interpreter.result(program, batch, program.result()),
                )
            })
            .transpose()
    }

    fn memory(&self) -> usize {
        self.interpreter.usage().total()
    }
}
