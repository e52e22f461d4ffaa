//! A program on the GPU: loading it, and running its steps.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use gruffle_core::formats::check_finite;
use gruffle_core::split::{HostExperts, OffloadMode, Partition};
use gruffle_core::{
    Batch, Error, Executable, ExpertHits, HeadStep, Limits, Outputs, Pass, Result, RowCounts, Span, Want,
};
use tracing::{debug, trace};

use super::expert_cache::RunningCache;
use super::graphs::{Graphs, batch_sizes, graph_size};
use super::weight_streamer::WeightStreamer;
use crate::driver::{Address, Allocations, Event, Stream};
use crate::heuristics::matmul::BatchSizes;
use crate::kernel::Library;
use crate::kernel::step::StepResults;
use crate::lower::{LoweredStep, covering_launches, lower, lower_in_parts};
use crate::memory::{HostStep, Layout, QUEUE_DEPTH};
use crate::plan::FusionPlan;
use crate::step::{ResultsRef, StepRequest, StepShape};
use crate::target::Target;
use crate::threads;

/// A step whose description is on the device, and whose segments are being launched.
pub struct OpenStep {
    /// The step's rows, with those that pad it to the size of a graph.
    pub padded_rows: RowCounts,
    work: Work,
}

enum Work {
    Graphs(StepShape),
    Launches(LoweredStep),
}

/// A step that has been launched whole, and not yet collected.
struct InFlight {
    /// Which of the host's buffers and events the step has.
    queue_index: usize,
    /// The log-probabilities that each draw asked for.
    draws: Vec<Option<usize>>,
    logits: Address,
    /// The rows of logits to return.
    wanted_rows: Vec<Range<usize>>,
}

/// A step whose forward pass has been launched, and whose draws are yet to come.
struct StartedStep {
    logits: Address,
    rows: RowCounts,
}

pub struct GpuExecutable {
    // The streams, with the streamer's and the cache's, are dropped first, which waits for the work that uses the other fields.
    stream: Stream,
    streamer: Option<WeightStreamer>,
    expert_cache: Option<RunningCache>,
    graphs: Graphs,
    /// For each place in the queue, the end of the step that last had it.
    done: Vec<Event>,
    next_queue_index: usize,
    in_flight: VecDeque<InFlight>,
    /// The bytes of the host's description that uploads of the next step read.
    described_bytes: usize,
    started: Option<StartedStep>,
    /// How many tokens the last step sampled.
    last_samples: usize,
    /// How many rows of outputs the last step had.
    last_outputs: usize,
    pub(super) plan: FusionPlan,
    pub(super) layout: Layout,
    batch_sizes: BatchSizes,
    limits: Limits,
    allocations: Allocations,
    library: Arc<Library>,
}

impl GpuExecutable {
    /// Fuses and allocates, and then compiles the kernels while the weights upload.
    pub fn load(
        library: &Arc<Library>,
        target: &Target,
        partition: &Partition,
        limits: Limits,
        fusion: bool,
    ) -> Result<Self> {
        let start = Instant::now();
        let context = &library.context;
        let plan = FusionPlan::new(partition, fusion);
        trace!("the plan is\n{plan}");
        let (allocations, layout) =
            Allocations::make(context, |allocator| Layout::new(&plan, &limits, target, allocator))?;
        let launches = covering_launches(&plan, &layout, &limits);
        let uploader = layout.weights.uploader(&plan.program)?;
        debug!("allocated after {:.2?}", start.elapsed());
        thread::scope(|scope| {
            let compiling = scope.spawn(|| library.prepare(&launches));
            let uploaded = uploader.run(library);
            debug!("uploaded after {:.2?}", start.elapsed());
            uploaded.and(threads::join(compiling))
        })?;
        debug!("compiled after {:.2?}", start.elapsed());

        let stream = Stream::new(context)?;
        let streamed = &layout.weights.streamed;
        Ok(Self {
            graphs: Graphs::default(),
            stream,
            expert_cache: None,
            streamer: (!streamed.is_empty())
                .then(|| WeightStreamer::new(context, streamed.clone()))
                .transpose()?,
            done: (0..QUEUE_DEPTH).map(|_| Event::new(context)).collect::<Result<_>>()?,
            next_queue_index: 0,
            in_flight: VecDeque::new(),
            described_bytes: 0,
            started: None,
            last_samples: 0,
            last_outputs: 0,
            batch_sizes: batch_sizes(&plan, &layout, &limits),
            plan,
            layout,
            limits,
            allocations,
            library: library.clone(),
        })
    }

    /// Starts the plan's cache of experts, with what computes its misses. No step may run before that.
    pub fn with_host_experts(mut self, host: Box<dyn HostExperts>) -> Result<Self> {
        let (context, Self { plan, layout, .. }) = (&self.library.context, &self);
        let start = |layout| RunningCache::start(&self.library, plan, layout, host);
        self.expert_cache = layout.expert_cache.clone().map(start).transpose()?;
        self.done = (0..QUEUE_DEPTH).map(|_| Event::sleeping(context)).collect::<Result<_>>()?;
        Ok(self)
    }

    /// Uploads the description of a checked batch. The caller then launches each segment in turn, and ends the step.
    pub fn begin(&mut self, batch: &Batch, mode: OffloadMode) -> Result<OpenStep> {
        self.clear_results();
        let request = self.request(batch);
        let graph_size = request.graph_size.filter(|_| mode == OffloadMode::OnHost);
        let shape = self.describe(&StepRequest { graph_size, ..request })?;
        if let (OffloadMode::Streamed, Some(streamer)) = (mode, &mut self.streamer) {
            streamer.start()?;
        }
        let padded_rows = shape.rows;
        let work = match graph_size {
            Some(_) => Work::Graphs(shape),
            None => Work::Launches(lower(&self.plan, &self.layout, &shape, mode)),
        };
        Ok(OpenStep { padded_rows, work })
    }

    /// The host's buffers for the next step.
    fn host(&self) -> HostStep {
        self.layout.step.host[self.next_queue_index]
    }

    /// Makes the host's buffers ready for the next step.
    fn clear_results(&mut self) {
        // SAFETY: the last step that had these buffers has been collected or waited for.
        unsafe { self.host().results.as_slice()[0] = StepResults::default() };
        self.described_bytes = 0;
    }

    /// A step of the model, with its draws.
    fn request<'a>(&self, batch: &'a Batch) -> StepRequest<'a> {
        StepRequest {
            batch,
            hidden_rows: None,
            graph_size: graph_size(batch, &self.limits),
            defers_draws: false,
            results: ResultsRef { address: self.host().results.address, first_token: 0 },
        }
    }

    /// Has `write` describe something behind what earlier uploads may still be reading, and uploads that.
    fn upload<T>(&mut self, write: impl FnOnce(&Self, &mut [u8]) -> (T, usize)) -> Result<T> {
        let HostStep { description, .. } = self.host();
        // SAFETY: no upload that is still to run reads this part.
        let room = &mut unsafe { description.as_slice() }[self.described_bytes..];
        let (result, bytes) = write(self, room);
        self.described_bytes += bytes;
        // SAFETY: the device's buffer is as large as the host's, which stays as it is until the step is done.
        unsafe { self.stream.upload(self.layout.step.description, &room[..bytes])? };
        Ok(result)
    }

    /// Uploads a step's description, captures any graphs that it lacks, and returns its shape.
    fn describe(&mut self, request: &StepRequest) -> Result<StepShape> {
        let shape =
            self.upload(|this, bytes| this.layout.format.describe(&this.plan.program, request, bytes))?;
        self.upload_given_rows(request.batch)?;
        if request.graph_size.is_some() {
            self.graphs.capture(&shape, &self.library, &self.stream, &self.plan, &self.layout)?;
        }
        Ok(shape)
    }

    fn upload_given_rows(&self, batch: &Batch) -> Result<()> {
        for (span, rows) in batch.span_rows() {
            for given in &span.extras.given {
                let width = self.plan.program.given_width();
                let offset = (rows.start + given.tokens.start) * width * size_of::<f32>();
                let bytes = bytemuck::cast_slice(given.rows(width));
                if !bytes.is_empty() {
                    // SAFETY: the buffer has a row for each token of a checked batch, and the bytes are not pinned.
                    unsafe { self.stream.upload(self.layout.given_rows + offset as Address, bytes)? };
                }
            }
        }
        Ok(())
    }

    /// Launches a step of a whole program, and returns the address of its logits.
    fn run_whole(&mut self, request: &StepRequest) -> Result<Address> {
        let shape = self.describe(request)?;
        let Self { library, stream, plan, layout, graphs, expert_cache, .. } = self;
        if let (Some(cache), Pass::Model) = (expert_cache, shape.pass) {
            if shape.uploads_experts(shape.rows.tokens) {
                let step = lower(plan, layout, &shape, OffloadMode::OnHost);
                // SAFETY: the launches point into the layout, for a step within its limits.
                return unsafe { cache.run_long_step(stream, self.next_queue_index, &step.segments[0]) }
                    .map(|()| step.logits);
            }
            cache.begin_short_step(stream, self.next_queue_index)?;
        }
        // SAFETY: the launches point into the layout, for a step within its limits.
        unsafe {
            match request.graph_size.map(|_| graphs.of(&shape)) {
                Some(graphs) => stream.replay(&graphs.segments[0]).map(|()| graphs.logits),
                None => lower_in_parts(plan, layout, &shape, |launches| library.run(stream, launches)),
            }
        }
    }

    /// Launches the draws of a step whose forward pass has been launched.
    fn run_draws(&mut self, batch: &Batch, logits: Address) -> Result<()> {
        let results = self.host().results.address;
        self.upload(|this, bytes| ((), this.layout.format.draws.describe(batch, results, bytes)))?;
        let Layout { sample, step, .. } = &self.layout;
        let launches = sample.launches(step.description, logits, step.ids, batch.draws().count());
        let launches = Vec::from_iter(launches.into_iter().filter(|launch| launch.blocks > 0));
        // SAFETY: the launches point into the layout, for a step within its limits.
        unsafe { self.library.run(&self.stream, &launches) }
    }

    /// Launches something of the next step, which must have a place in the queue.
    fn launch_next<T>(&mut self, launch: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // Logits stay in a buffer that the next step overwrites.
        let holds_logits = self.in_flight.back().is_some_and(|step| !step.wanted_rows.is_empty());
        if self.in_flight.len() == QUEUE_DEPTH || holds_logits || self.started.is_some() {
            return Err(Error::Batch("an earlier step must be collected first".into()));
        }
        self.clear_results();
        // Part of a failed step may be queued, and the next step takes the same buffers.
        launch(self).inspect_err(|_| _ = self.stream.wait())
    }

    pub fn launch(&mut self, step: &OpenStep, segment: usize) -> Result<()> {
        // SAFETY: the launches point into the layout, for a step within its limits.
        unsafe {
            match (&step.work, &mut self.streamer) {
                (Work::Graphs(shape), _) => self.stream.replay(&self.graphs.of(shape).segments[segment]),
                (Work::Launches(step), Some(streamer)) => {
                    streamer.run(&self.library, &self.stream, &step.segments[segment])
                }
                (Work::Launches(step), None) => {
                    self.library.run(&self.stream, &step.segments[segment].launches)
                }
            }
        }
    }

    /// Puts the step in the queue, to be collected.
    pub fn end(&mut self, batch: &Batch, step: OpenStep) -> Result<()> {
        let logits = match step.work {
            Work::Graphs(shape) => self.graphs.of(&shape).logits,
            Work::Launches(lowered) => lowered.logits,
        };
        self.enqueue(&[batch], logits)
    }

    /// Queues batches that have been launched, as one step. The last has left its logits at `logits`.
    fn enqueue(&mut self, batches: &[&Batch], logits: Address) -> Result<()> {
        let queue_index = self.next_queue_index;
        self.expert_cache.iter().try_for_each(|cache| cache.end_step(&self.stream, queue_index))?;
        self.stream.record(&self.done[queue_index])?;
        let batches = if self.plan.has_logits() { batches } else { &[] };
        let draws = Vec::from_iter(batches.iter().flat_map(|batch| batch.draws()).map(|it| it.logprobs));
        let last_spans = batches.last().map_or(&[][..], |batch| &batch.spans);
        self.last_samples = draws.len();
        self.last_outputs = last_spans.iter().map(Span::outputs).sum();
        self.in_flight.push_back(InFlight {
            queue_index,
            draws,
            logits,
            wanted_rows: wanted_rows(last_spans),
        });
        self.next_queue_index = (queue_index + 1) % QUEUE_DEPTH;
        Ok(())
    }

    pub fn wait(&self) -> Result<()> {
        self.stream.wait()
    }

    fn download_logits(&self, step: &InFlight) -> Result<Vec<f32>> {
        let width = self.plan.program.width(self.plan.program.result());
        let mut logits = vec![0.0_f32; step.wanted_rows.iter().map(Range::len).sum::<usize>() * width];
        let mut rest = logits.as_mut_slice();
        for rows in &step.wanted_rows {
            let part = rest.split_off_mut(..rows.len() * width).expect("there is room for all ranges");
            let from = step.logits + (rows.start * width * size_of::<f32>()) as Address;
            self.stream.download(from, bytemuck::cast_slice_mut(part))?;
        }
        check_finite(&logits).map_err(|_| Error::NonFiniteLogits)?;
        Ok(logits)
    }
}

/// The ranges of output rows that spans want as logits.
fn wanted_rows(spans: &[Span]) -> Vec<Range<usize>> {
    let mut end = 0;
    let rows = spans.iter().filter_map(|span| {
        end += span.outputs();
        matches!(span.want, Want::Logits(1..)).then(|| end - span.outputs()..end)
    });
    // Neighbours are joined, since each download waits for the device.
    let rows = Vec::from_iter(rows);
    rows.chunk_by(|a, b| a.end == b.start).map(|run| run[0].start..run[run.len() - 1].end).collect()
}

impl Executable for GpuExecutable {
    fn queue_depth(&self) -> usize {
        QUEUE_DEPTH
    }

    fn decode_batch(&self, ready: usize) -> usize {
        self.batch_sizes.of(ready)
    }

    fn start_forward(&mut self, batch: &Batch) -> Result<()> {
        batch.check(&self.plan.program, &self.limits, self.last_samples)?;
        let logits = self
            .launch_next(|this| this.run_whole(&StepRequest { defers_draws: true, ..this.request(batch) }))?;
        self.started = Some(StartedStep { logits, rows: batch.row_counts() });
        Ok(())
    }

    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let checked = batch.check(&self.plan.program, &self.limits, self.last_samples);
        let logits = match self.started.take() {
            None => checked.and_then(|()| self.launch_next(|this| this.run_whole(&this.request(batch))))?,
            Some(StartedStep { logits, rows }) => {
                let drawn = checked.and_then(|()| match rows == batch.row_counts() {
                    true => self.run_draws(batch, logits),
                    false => Err(Error::Batch("the step is not the one that was started".into())),
                });
                drawn.inspect_err(|_| _ = self.stream.wait()).map(|()| logits)?
            }
        };
        self.enqueue(&[batch], logits)
    }

    fn submit_head(&mut self, steps: &[HeadStep]) -> Result<()> {
        HeadStep::check_all(steps, &self.plan.program, &self.limits, self.last_outputs)?;
        let logits = self.launch_next(|this| {
            let (mut first_token, mut logits) = (0, 0);
            for HeadStep { batch, hidden_rows } in steps {
                let request = this.request(batch);
                let results = ResultsRef { first_token, ..request.results };
                logits =
                    this.run_whole(&StepRequest { hidden_rows: Some(hidden_rows), results, ..request })?;
                first_token += batch.draws().count();
            }
            Ok(logits)
        })?;
        self.enqueue(&Vec::from_iter(steps.iter().map(|step| &step.batch)), logits)
    }

    fn collect(&mut self) -> Result<Outputs> {
        let step = self.in_flight.pop_front().ok_or_else(|| Error::Batch("no step was submitted".into()))?;
        self.done[step.queue_index].wait()?;
        self.expert_cache.iter_mut().for_each(|cache| cache.count_uses(step.queue_index));
        // SAFETY: the step is done, and no later one has its buffers yet.
        let results = unsafe { self.layout.step.host[step.queue_index].results.as_slice::<u8>() };
        let outputs = self.layout.format.draws.read(results, &step.draws)?;
        Ok(Outputs { logits: self.download_logits(&step)?, ..outputs })
    }

    fn memory(&self) -> usize {
        self.allocations.device_bytes()
    }

    fn expert_hits(&self) -> Option<ExpertHits> {
        self.expert_cache.as_ref().map(RunningCache::hits)
    }
}
