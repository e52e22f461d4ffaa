//! The shared part of synchronous executables, such as the CPU's and the reference's: checking batches, queueing
//! results and sampling.

use std::borrow::Cow;
use std::collections::VecDeque;

use crate::backend::{Executable, Outputs};
use crate::batch::{Batch, Span, Token};
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::program::{HeadKind, Pass, Program};
use crate::sampling::SampleParams;

/// A program's forward pass, with its KV cache.
pub trait Forward: Send {
    /// Computes the outputs of a batch that has been checked. `tokens` has the id for each of its rows.
    fn outputs(&mut self, program: &Program, batch: &Batch, tokens: &[u32]) -> Result<Outputs>;

    /// Computes the [outputs](Self::outputs) of the program's head. `hidden` has a state for each row.
    fn head_outputs(&mut self, _: &Program, _: &Batch, _tokens: &[u32], _hidden: &[f32]) -> Result<Outputs> {
        Err(Error::Unsupported("the back end runs no drafting head".into()))
    }

    /// The bytes that the forward pass has allocated.
    fn memory(&self) -> usize;
}

/// An [`Executable`] that computes each step as it is submitted.
pub struct HostExecutable<F> {
    forward: F,
    program: Program,
    limits: Limits,
    queue_depth: usize,
    sampled: Vec<u32>,
    finished: VecDeque<Result<Outputs>>,
}

impl<F: Forward> HostExecutable<F> {
    /// Wraps a forward pass in an executable that holds the outputs of at most `queue_depth` steps.
    pub fn new(forward: F, program: &Program, limits: Limits, queue_depth: usize) -> Self {
        let program = program.clone();
        Self { forward, program, limits, queue_depth, sampled: Vec::new(), finished: VecDeque::new() }
    }

    /// Checks a batch, and returns the id of each of its rows.
    fn ids(&self, batch: &Batch) -> Result<Vec<u32>> {
        batch.check(&self.program, &self.limits, self.sampled.len())?;
        let id = |token: &Token| match *token {
            Token::Id(id) => id,
            Token::Sampled(index) => self.sampled[index],
        };
        let ids: Vec<u32> = batch.spans.iter().flat_map(|span| &span.tokens).map(id).collect();
        if ids.contains(&Outputs::REJECTED) {
            return Err(Error::Batch("an input names a draw that followed a rejected draft".into()));
        }
        Ok(ids)
    }
}

/// A batch with the positions that RoPE takes in a pass.
pub fn as_rotated<'a>(program: &Program, pass: Pass, batch: &'a Batch) -> Cow<'a, Batch> {
    let mut rotated = Cow::Borrowed(batch);
    if pass == Pass::Head && program.head().is_some_and(|head| head.kind == HeadKind::ModelCache) {
        rotated.to_mut().spans.iter_mut().for_each(|span| span.position += 1);
    }
    rotated
}

/// Draws the tokens that a batch wants from the logits of its output rows, and keeps the rows that it wants.
pub fn sample_outputs(
    program: &Program,
    batch: &Batch,
    ids: &[u32],
    mut logits: Vec<f32>,
) -> Result<Outputs> {
    // This is a fold because a search that may stop early is not vectorised.
    if logits.iter().fold(false, |found, logit| found | !logit.is_finite()) {
        return Err(Error::NonFiniteLogits);
    }
    let width = program.width(program.result());
    let mut tokens = Vec::new();
    let (mut read, mut kept) = (0, 0);
    for (span, inputs) in batch.span_rows() {
        let rows = read..read + span.outputs() * width;
        read = rows.end;
        if span.draws().is_empty() {
            logits.copy_within(rows.clone(), kept);
            kept += rows.len();
        } else {
            let inputs = &ids[inputs.end - span.outputs()..inputs.end];
            draw_while_accepted(span.draws(), logits[rows].chunks_mut(width), inputs, &mut tokens);
        }
    }
    logits.truncate(kept);
    Ok(Outputs { tokens, logits, hidden: Vec::new() })
}

/// Adds a token for each of a span's draws. Each has a row of logits, and the input that this row came from.
fn draw_while_accepted<'a>(
    draws: &[SampleParams],
    rows: impl Iterator<Item = &'a mut [f32]>,
    inputs: &[u32],
    tokens: &mut Vec<u32>,
) {
    let mut last = inputs[0];
    for ((params, logits), &input) in draws.iter().zip(rows).zip(inputs) {
        last = if input == last { params.sample(logits, input) } else { Outputs::REJECTED };
        tokens.push(last);
    }
}

impl<F: Forward> Executable for HostExecutable<F> {
    fn queue_depth(&self) -> usize {
        self.queue_depth
    }

    fn submit(&mut self, batch: &Batch) -> Result<()> {
        if self.finished.len() == self.queue_depth {
            return Err(Error::Batch("an earlier step must be collected first".into()));
        }
        let ids = self.ids(batch)?;
        let outputs = self.forward.outputs(&self.program, batch, &ids);
        // A step that was queued behind a failed one is still valid: the failure is what gets reported.
        let placeholders = || batch.spans.iter().flat_map(Span::draws).map(|_| 0).collect();
        self.sampled = outputs.as_ref().map_or_else(|_| placeholders(), |outputs| outputs.tokens.clone());
        self.finished.push_back(outputs);
        Ok(())
    }

    fn collect(&mut self) -> Result<Outputs> {
        self.finished.pop_front().unwrap_or_else(|| Err(Error::Batch("no step was submitted".into())))
    }

    fn run_head(&mut self, batch: &Batch, hidden: &[f32]) -> Result<Outputs> {
        let width = self.program.hidden(Pass::Head).map(|value| self.program.width(value));
        if width.is_none_or(|width| hidden.len() != batch.tokens() * width) {
            return Err(Error::Batch("a head's step needs a head, and a hidden state for each token".into()));
        }
        let ids = self.ids(batch)?;
        self.forward.head_outputs(&self.program, batch, &ids, hidden)
    }

    fn memory(&self) -> usize {
        self.forward.memory()
    }
}
