//! Timing one op on a back end.
//!
//! A back end runs only whole steps. So a benchmark times a chain of copies of its op, each with weights of
//! its own so that they come from memory, and takes off the time of the same step without them.

use std::time::{Duration, Instant};

use gruffle_core::bench::{Bench, ScanSample};
use gruffle_core::{
    Backend, Batch, Executable, PAGE_TOKENS, ProgramBuilder, Result, SampleParams, Scan, ScanWeights, Tensor,
    TensorType, Value, Want,
};

use crate::cases::recurrent::{self, Decay};
use crate::data::Random;
use crate::script::{Scenario, Script, Sequence, program};

/// The width of the residual stream in an 8B model.
pub const WIDTH: usize = 4096;

/// A chain grows until it takes this long, or reaches one of the two limits below.
const CHAIN_TIME: Duration = Duration::from_millis(20);
pub const CHAIN_COPIES: usize = 32;
const CHAIN_BYTES: usize = 1 << 30;
/// A step is repeated for this long, and at least twice.
const REPEAT_TIME: Duration = Duration::from_millis(100);
/// The size of the bandwidth test, which is over ten times a server's last-level cache.
const READ_BYTES: usize = 4 << 30;

/// One point of the grid of scan benchmarks.
#[derive(Clone, Copy, Debug)]
pub struct ScanPoint {
    /// The scan's shape.
    pub shape: Scan,
    /// The number of tokens in each sequence.
    pub tokens: usize,
    /// The number of sequences in the call.
    pub sequences: usize,
}

/// One op at one size.
pub struct Benchmark {
    /// The op that is timed, which is one of [`OPS`](crate::OPS).
    pub op: &'static str,
    /// The op's shape and types.
    pub description: String,
    /// Rows in the step.
    pub tokens: usize,
    /// The fewest bytes that the op must read and write, with activations as f32.
    pub bytes: usize,
    /// The op's FLOPs, if it is a product of matrices.
    pub flops: Option<usize>,
    /// The scan to time as a call by itself, on a back end that has one.
    pub call: Option<ScanPoint>,
    pub(super) max_copies: usize,
    pub(super) build: Box<BuildChain>,
}

/// Makes a chain of so many copies. The last batch is the one to time.
pub type BuildChain = dyn Fn(&mut Random, usize) -> Scenario;

impl Benchmark {
    /// The name of [`read`](Self::read), which is no op of a program.
    pub const READ: &str = "read";

    /// Reading memory and nothing else: the bound on every op that streams weights.
    pub fn read() -> Self {
        let description = format!("{} GiB of memory", READ_BYTES >> 30);
        Self::chain(Self::READ, description, 1, READ_BYTES, |_, _, x, _| x)
    }

    /// Measures the best time of one copy of the op. It is zero if that is lost in the noise of a step.
    pub fn measure(&self, backend: &dyn Bench) -> Result<Duration> {
        if self.op == Self::READ {
            return backend.time_read(self.bytes);
        }
        let sample = self.call.map(|call| scan_sample(call.shape, vec![call.tokens; call.sequences]));
        if let Some(time) = sample.and_then(|sample| backend.time_scan(&sample)) {
            return time;
        }
        let time = |copies| fastest(backend, &(self.build)(&mut Random::named(self.op), copies));
        let bare = time(0)?;
        let one = time(1)?.saturating_sub(bare);
        let wanted = CHAIN_TIME.div_duration_f64(one) as usize;
        match wanted.min(self.max_copies).min(CHAIN_BYTES / self.bytes) {
            0 | 1 => Ok(one),
            copies => Ok(time(copies)?.saturating_sub(bare) / copies as u32),
        }
    }

    /// A selective scan of so many sequences of so many tokens.
    pub(super) fn scan(decay: Decay, shape: Scan, tokens: usize, sequences: usize) -> Self {
        let width = shape.heads * shape.head_size;
        let build = Box::new(move |random: &mut Random, copies| {
            let mut b = ProgramBuilder::default();
            let x = b.embed(&random.inputs(width, 1.0));
            // A quick decay keeps a chain from overflowing.
            let result = recurrent::scan(random, &mut b, x, (decay, shape), 10.0, copies);
            let mut script = Script::new(random, program(b, result));
            (0..sequences).for_each(|_| {
                _ = script.span(&mut Sequence::default(), tokens, Want::Token(SampleParams::GREEDY))
            });
            script.step();
            script.finish()
        });
        let row = 2 * width + shape.heads + 2 * shape.groups * shape.state_size;
        Self {
            op: "scan",
            description: recurrent::describe(decay, shape),
            tokens: tokens * sequences,
            bytes: sequences * (tokens * row + width * shape.state_size) * size_of::<f32>(),
            flops: None,
            call: None,
            max_copies: CHAIN_COPIES,
            build,
        }
    }

    /// An op whose copies each take the result of the one before, which is `WIDTH` wide.
    pub(super) fn chain(
        op: &'static str,
        description: String,
        tokens: usize,
        bytes: usize,
        link: impl Fn(&mut Random, &mut ProgramBuilder, Value, usize) -> Value + 'static,
    ) -> Self {
        let build = Box::new(move |random: &mut Random, copies| {
            let mut b = ProgramBuilder::default();
            let x = b.embed(&random.inputs(WIDTH, 1.0));
            let result = link(random, &mut b, x, copies);
            step_at(Script::new(random, program(b, result)), 0, tokens)
        });
        Self { op, description, tokens, bytes, flops: None, call: None, max_copies: CHAIN_COPIES, build }
    }
}

/// A step of `tokens`, after as many as it takes to fill `depth` positions with pages that all differ.
pub fn step_at(mut script: Script, depth: usize, tokens: usize) -> Scenario {
    let pages = (0..depth / PAGE_TOKENS).flat_map(|_| script.filled_pages(1)).collect();
    script.span(&mut Sequence::after(pages), tokens, Want::Token(SampleParams::GREEDY)).step();
    script.finish()
}

/// A weight's bytes under a new name, so that a back end keeps another copy of them.
pub fn renamed(weight: &Tensor, copy: usize) -> Tensor {
    Tensor::new(format!("{}.{copy}", weight.name), &weight.shape, weight.kind, weight.data.clone())
}

pub fn weight_bytes(kind: TensorType, weights: usize) -> usize {
    weights / kind.block_weights() * kind.block_bytes()
}

fn fastest(backend: &dyn Backend, scenario: &Scenario) -> Result<Duration> {
    let mut executable = backend.load(&scenario.program, scenario.limits)?;
    let (timed, setup) = scenario.batches.split_last().expect("a benchmark has a step");
    setup.iter().try_for_each(|batch| time(&mut *executable, batch).map(drop))?;
    // The first run may compile kernels and touch fresh memory.
    let mut best = time(&mut *executable, timed)?;
    let start = Instant::now();
    loop {
        best = best.min(time(&mut *executable, timed)?);
        if start.elapsed() > REPEAT_TIME {
            return Ok(best);
        }
    }
}

fn time(executable: &mut dyn Executable, batch: &Batch) -> Result<Duration> {
    let start = Instant::now();
    executable.submit(batch)?;
    executable.collect()?;
    Ok(start.elapsed())
}

/// Random inputs and weights for a standalone scan of sequences with these lengths. They are the same every time.
pub fn scan_sample(shape: Scan, lengths: Vec<usize>) -> ScanSample {
    let Scan { heads, head_size, state_size, groups } = shape;
    let mut random = Random::named("scan");
    let tokens: usize = lengths.iter().sum();
    let widths = [heads * head_size, heads, groups * state_size, groups * state_size];
    let inputs = widths.map(|width| random.gaussian(tokens * width, 1.0));
    let rates = random.gaussian(if head_size == 1 { heads * state_size } else { heads }, 1.0);
    let a = rates.iter().map(|x| -0.3 * x.exp()).collect();
    let [dt_bias, d] = [(); 2].map(|()| random.gaussian(heads, 0.5));
    ScanSample { shape, lengths, inputs, weights: ScanWeights { a, dt_bias, d } }
}
