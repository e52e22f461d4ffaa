//! A share of a split program on the CPU.

use gruffle_core::host::draw;
use gruffle_core::split::{Mail, Runner, Share, Step};
use gruffle_core::{Op, Outputs, Result};

use crate::interpreter::Interpreter;
use crate::simd::Simd;

pub struct CpuRunner<S> {
    pub interpreter: Interpreter<S>,
    pub share: Share,
}

impl<S: Simd> Runner for CpuRunner<S> {
    fn begin(&mut self, step: &Step) -> Result<()> {
        self.interpreter.begin(step.batch());
        Ok(())
    }

    fn run(&mut self, step: &Step, leg: usize, mail: &mut Mail) -> Result<()> {
        let leg = &self.share.legs(step.course())[leg];
        self.interpreter.run(&self.share.program, step.batch(), step.tokens(), leg, mail)
    }

    fn finish(&mut self, step: &Step) -> Result<Option<Outputs>> {
        let (program, batch, tokens) = (&self.share.program, step.batch(), step.tokens());
        let has_logits = program.op(program.result()) != Op::Elsewhere;
        has_logits.then(|| draw(program, batch, tokens, self.interpreter.logits(program, batch))).transpose()
    }

    fn memory(&self) -> usize {
        self.interpreter.usage().total()
    }
}
