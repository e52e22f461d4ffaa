//! What a device offers the engine.

use std::time::Duration;

use crate::suite::ScanSample;
use crate::{Attention, Batch, Error, Paging, Program, Result};

/// The most that any one step holds. A back end allocates for these once, at load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in a step.
    pub tokens: usize,
    /// Spans in a step.
    pub sequences: usize,
    /// Rows of logits in a step, whether sampled from or returned.
    pub outputs: usize,
    /// Tokens in a sequence.
    pub context: usize,
    /// Pages in the KV cache of a layer without a window.
    pub pages: usize,
    /// Pages in the KV cache of a layer with one.
    pub window_pages: usize,
    /// [`Slots`](crate::Slots) of recurrent state.
    pub slots: usize,
    /// [`Adjustment`](crate::Adjustment)s in a step, over all its draws.
    pub adjustments: usize,
}

impl Limits {
    /// Pages in a layer's KV cache.
    pub fn pages_of(&self, layer: &Attention) -> usize {
        match layer.paging() {
            Paging::Whole => self.pages,
            Paging::Window => self.window_pages,
        }
    }
}

/// What a back end rounds activations to before it multiplies them by weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// f16, or something finer.
    F16,
    /// Eight-bit integers, with a scale for every 32.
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
    /// The device in a few words, for people.
    fn describe(&self) -> String;

    /// The class of its matmuls, which the op tests hold it to.
    fn precision(&self) -> Precision;

    /// How long a selective scan takes as a call by itself, if it has such a call.
    fn time_scan(&self, _sample: &ScanSample) -> Option<Result<Duration>> {
        None
    }

    /// How long it takes at best to read so many bytes of its memory, and do nothing with them.
    fn time_read(&self, _bytes: usize) -> Result<Duration> {
        Err(Error::Unsupported(format!("only the CPU can time plain reads, not {}", self.describe())))
    }

    /// Fuses, compiles and allocates, and takes in the weights.
    fn load(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>>;
}

/// What a step gave, in the order of its spans.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outputs {
    /// One for each span that wanted a token.
    pub tokens: Vec<u32>,
    /// The rows that spans wanted as logits, one after another.
    pub logits: Vec<f32>,
}

/// A program on a device, with the bytes of its KV cache and its recurrent states.
pub trait Executable: Send {
    /// How many steps may be submitted and not yet collected. With two, the device never waits for the host.
    fn queue_depth(&self) -> usize;

    /// Starts a step. One that wants logits must be collected before the next is submitted.
    fn submit(&mut self, batch: &Batch) -> Result<()>;

    /// Waits for the oldest step that has not been collected. Its logits are finite.
    fn collect(&mut self) -> Result<Outputs>;

    /// Bytes that this executable allocated on its device.
    fn memory(&self) -> usize;
}
