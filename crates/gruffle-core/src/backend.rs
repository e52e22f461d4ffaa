//! What a device offers the engine.

use std::ops::AddAssign;

use crate::batch::Batch;
use crate::error::{Error, Result};
use crate::head_step::HeadStep;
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
    /// For each draw that [asks for them](crate::SampleParams::logprobs), tokens with their log-probabilities: the
    /// drawn one, and then the likeliest.
    pub logprobs: Vec<Vec<(u32, f32)>>,
}

/// A program on a device, with the bytes of its KV cache and its recurrent states.
pub trait Executable: Send {
    /// How many steps may be submitted and not yet collected. With two, the host can prepare a step while the
    /// device runs the one before.
    fn queue_depth(&self) -> usize;

    /// How many of so many sequences a step of one token each should take. Just past the end of a tile, all of them
    /// generate faster if a few wait.
    fn decode_batch(&self, ready: usize) -> usize {
        ready
    }

    /// Lets the device start a step's forward pass while the host still works out its draws, such as their masks.
    ///
    /// The next step to be submitted must be this batch, with any other parameters for those draws. It counts as
    /// queued from now on. A back end that cannot work ahead does nothing here.
    fn start_forward(&mut self, _batch: &Batch) -> Result<()> {
        Ok(())
    }

    /// Starts a step. A step that wants logits must be collected before the next is submitted.
    fn submit(&mut self, batch: &Batch) -> Result<()>;

    /// Waits for the oldest step that has not been collected. Its logits are finite.
    fn collect(&mut self) -> Result<Outputs>;

    /// Starts steps of the program's [head](Program::head), which run one after another without the host.
    ///
    /// They count as one step, whose outputs are those of them all. Only the last may want logits.
    fn submit_head(&mut self, _steps: &[HeadStep]) -> Result<()> {
        Err(Error::Unsupported("the back end runs no drafting head".into()))
    }

    /// Bytes that this executable allocated on its device.
    fn memory(&self) -> usize;

    /// How the cache of experts has served all steps so far, if there is one.
    fn expert_hits(&self) -> Option<ExpertHits> {
        None
    }
}

/// How a cache of experts has served the assignments of tokens to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertHits {
    /// The assignments whose expert was on the GPU before their step began.
    pub hits: u64,
    /// The assignments that the CPU computed, or whose expert their step uploaded.
    pub misses: u64,
}

impl AddAssign for ExpertHits {
    fn add_assign(&mut self, other: Self) {
        self.hits += other.hits;
        self.misses += other.misses;
    }
}
