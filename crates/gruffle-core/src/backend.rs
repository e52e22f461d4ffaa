//! What a device offers the engine.

use crate::batch::Batch;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::program::Program;

/// What a back end rounds activations to before it multiplies them by weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Activations are f16 or finer.
    F16,
    /// Activations are int8, with a scale for every 32.
    Int8,
}

impl Precision {
    /// The normalised squared error that one matmul may have.
    pub fn matmul_error(self) -> f64 {
        match self {
            Self::F16 => 1e-6,
            Self::Int8 => 5e-4,
        }
    }
}

/// A device that programs can be loaded onto.
pub trait Backend: Send + Sync {
    /// Names the device in a few words, for people.
    fn describe(&self) -> String;

    /// The precision of the back end's matmuls, which sets the op suite's tolerances.
    fn precision(&self) -> Precision;

    /// Whether spans may have [drafts](crate::Span::drafts), as speculative decoding needs.
    fn verifies_drafts(&self) -> bool {
        false
    }

    /// Makes a program ready to run: fuses its ops, compiles kernels, allocates memory and loads the weights.
    fn load(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>>;
}

/// What a step gave, in the order of its spans.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outputs {
    /// The sampled tokens, one for each of the spans' [draws](crate::Span::draws).
    pub tokens: Vec<u32>,
    /// The rows that spans wanted as logits, one after another.
    pub logits: Vec<f32>,
    /// For a program with a [head](Program::head), the hidden state of each row of outputs.
    pub hidden: Vec<f32>,
}

impl Outputs {
    /// What stands for a draw that follows a rejected draft. It keeps each span's tokens at offsets that do not
    /// depend on what was accepted.
    pub const REJECTED: u32 = u32::MAX;
}

/// A program on a device, with the bytes of its KV cache and its recurrent states.
pub trait Executable: Send {
    /// How many steps may be submitted and not yet collected. With two, the host can prepare a step while the
    /// device runs the one before.
    fn queue_depth(&self) -> usize;

    /// Starts a step. A step that wants logits must be collected before the next is submitted.
    fn submit(&mut self, batch: &Batch) -> Result<()>;

    /// Waits for the oldest step that has not been collected. Its logits are finite.
    fn collect(&mut self) -> Result<Outputs>;

    /// Runs a step of the program's [head](Program::head), given a hidden state for each token, and waits for it.
    fn run_head(&mut self, _batch: &Batch, _hidden: &[f32]) -> Result<Outputs> {
        Err(Error::Unsupported("the back end runs no drafting head".into()))
    }

    /// Bytes that this executable allocated on its device.
    fn memory(&self) -> usize;
}
