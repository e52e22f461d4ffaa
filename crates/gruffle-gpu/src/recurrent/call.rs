//! One selective scan, to run on the caller's own buffers.

use std::collections::HashSet;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gruffle_core::bench::ScanSample;
use gruffle_core::{Error, Result, ScanWeights};

use super::{Recurrence, Spans, scan, step};
use crate::Gpu;
use crate::driver::{Address, Stream};
use crate::kernel::{Launch, Library, args};
use crate::resources::{Allocations, Fill, constant};
use crate::target::Target;

/// The device addresses of a call's buffers, which are dense f32.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScanBuffers {
    /// x, dt, B and C, with a row for each token.
    pub inputs: [Address; 4],
    /// A state for each sequence.
    pub states: Address,
    /// A row for each token.
    pub output: Address,
}

/// A scan's weights on the device, with the kernels and the scratch memory to run it.
pub struct Scan {
    shape: Recurrence,
    weights: ScanWeights<Address>,
    scratch: Address,
    most_tokens: usize,
    target: Target,
    allocations: Allocations,
    library: Arc<Library>,
}

impl Scan {
    /// Uploads weights that fit the shape, and compiles for calls of up to `most_tokens`.
    pub fn new(
        gpu: &Gpu,
        shape: gruffle_core::Scan,
        weights: ScanWeights<&[f32]>,
        most_tokens: usize,
    ) -> Result<Self> {
        if most_tokens > 1 << 30 {
            return Err(Error::Batch(format!("{most_tokens} tokens, where the limit is 2^30")));
        }
        let shape = Recurrence::of_scan(shape, weights.a.len());
        shape.check()?;
        let (allocations, (weights, scratch)) = Allocations::make(&gpu.library.context, |allocate| {
            let [a, dt_bias, d] = [weights.a, weights.dt_bias, weights.d]
                .map(|numbers| constant(allocate, "a scan's weights", numbers));
            let scratch = allocate(
                "activations",
                shape.scratch_bytes(most_tokens, Spans::MOST_GIVEN, &gpu.target),
                Fill::Scratch,
            )?;
            Ok((ScanWeights { a: a?, dt_bias: dt_bias?, d: d? }, scratch))
        })?;
        let scan = Self {
            shape,
            weights,
            scratch,
            most_tokens,
            target: gpu.target,
            allocations,
            library: gpu.library.clone(),
        };
        // A lone sequence gets each size of block at one of these lengths.
        let launches =
            [1, 2, 64].into_iter().flat_map(|tokens| scan.launches(ScanBuffers::default(), &[tokens]));
        gpu.library.prepare(&launches.map(|launch| launch.kernel).collect::<HashSet<_>>())?;
        Ok(scan)
    }

    /// Queues the scan of sequences that have these lengths, and whose tokens follow each other.
    ///
    /// # Safety
    /// The stream is null or belongs to the device's primary context. The buffers have the right sizes, and
    /// are valid until the work is done. No earlier call is still running on another stream.
    pub unsafe fn launch(
        &mut self,
        buffers: ScanBuffers,
        lengths: &[usize],
        stream: *mut c_void,
    ) -> Result<()> {
        let tokens = lengths.iter().copied().fold(0, usize::saturating_add);
        if tokens > self.most_tokens {
            return Err(Error::Batch(format!("{tokens} tokens, where the limit is {}", self.most_tokens)));
        }
        if tokens == 0 {
            return Ok(());
        }
        let mut addresses = buffers.inputs.into_iter().chain([buffers.states, buffers.output]);
        if addresses.any(|address| address == 0 || !address.is_multiple_of(16)) {
            return Err(Error::Batch("a scan's buffers must be device addresses aligned to 16 bytes".into()));
        }
        // SAFETY: the caller's promises.
        unsafe {
            self.library
                .run(&Stream::borrowed(&self.library.context, stream), &self.launches(buffers, lengths))
        }
    }

    /// Bytes allocated on the device.
    pub fn memory(&self) -> usize {
        self.allocations.bytes()
    }

    /// The median time of a call, in a graph that holds many on the same buffers.
    pub(crate) fn time(gpu: &Gpu, sample: &ScanSample) -> Result<Duration> {
        const CALLS: u32 = 500;
        let ScanWeights { a, dt_bias, d } = &sample.weights;
        let scan = Self::new(gpu, sample.shape, ScanWeights { a, dt_bias, d }, sample.lengths.iter().sum())?;
        let (_allocations, buffers) = Allocations::make(&gpu.library.context, |allocate| {
            let [x, dt, b, c] = sample.inputs.each_ref().map(|rows| constant(allocate, "activations", rows));
            let state_bytes =
                sample.lengths.len() * scan.shape.width() * scan.shape.state_size * size_of::<f32>();
            Ok(ScanBuffers {
                inputs: [x?, dt?, b?, c?],
                states: allocate("recurrent state", state_bytes, Fill::Zeros)?,
                output: allocate("activations", size_of_val(&*sample.inputs[0]), Fill::Scratch)?,
            })
        })?;
        let (stream, launches) =
            (Stream::new(&gpu.library.context)?, scan.launches(buffers, &sample.lengths));
        // SAFETY: the buffers have the sample's sizes, and outlive the stream.
        let graph = stream
            .capture(|| (0..CALLS).try_for_each(|_| unsafe { scan.library.run(&stream, &launches) }))?;
        let mut times = [Duration::ZERO; 7];
        for time in &mut times {
            let start = Instant::now();
            // SAFETY: as above.
            unsafe { stream.replay(&graph)? };
            stream.wait()?;
            *time = start.elapsed() / CALLS;
        }
        times.sort_unstable();
        Ok(times[times.len() / 2])
    }

    /// The lengths are arguments of the kernels, so that a graph can hold a call. Many take several launches.
    fn launches(&self, buffers: ScanBuffers, lengths: &[usize]) -> Vec<Launch> {
        let Recurrence { heads, state_size, groups, .. } = self.shape;
        let row = |start: Address, index: usize, width: usize| {
            start + (index * width * size_of::<f32>()) as Address
        };
        let ([x, dt, b, c], width) = (buffers.inputs, self.shape.width());
        let (mut launches, mut token) = (Vec::new(), 0);
        for (lengths, sequence) in lengths.chunks(Spans::MOST_GIVEN).zip((0..).step_by(Spans::MOST_GIVEN)) {
            let buffers = args::Recurrence {
                x: row(x, token, width),
                keys: row(b, token, groups * state_size),
                queries: row(c, token, groups * state_size),
                dt: row(dt, token, heads),
                out: row(buffers.output, token, width),
                rates: self.weights.a,
                dt_biases: self.weights.dt_bias,
                skips: self.weights.d,
                states: row(buffers.states, sequence, width * state_size),
                ..Default::default()
            };
            let spans = Spans::given(lengths);
            match lengths.iter().all(|&length| length == 1) {
                true => launches.push(step(self.shape, buffers, None, &spans)),
                false => launches.extend(scan(self.shape, buffers, self.scratch, &spans, &self.target)),
            }
            token += spans.rows;
        }
        launches
    }
}
