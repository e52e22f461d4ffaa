//! A program on the GPU, and running its steps.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use std::{panic, thread};

use gruffle_core::split::{OffloadMode, Partition};
use gruffle_core::{Batch, Error, Executable, Limits, Outputs, Result, Span, Want};
use tracing::{debug, trace};

use crate::Gpu;
use crate::conveyor::Conveyor;
use crate::driver::{Address, Event, Graph, Pinned, Stream};
use crate::kernel::Library;
use crate::kernel::args::Results;
use crate::layout::{Layout, runs};
use crate::lower::{Lowered, all_launches, lower};
use crate::plan::Plan;
use crate::resources::Allocations;
use crate::runner::{Boxes, RowCounts};
use crate::step::{self, Shape};

use crate::tiling::Tile;
use crate::weights::{Upload, upload};

/// One step runs while the next waits.
const QUEUE_DEPTH: usize = 2;

/// The host's side of a step in flight.
struct Slot {
    description: Pinned,
    results: Pinned,
    done: Event,
}

struct Submitted {
    slot: usize,
    draws: usize,
    logits: Address,
    /// The rows of logits to return.
    wanted: Vec<Range<usize>>,
}

/// A step whose description is on the device.
pub struct Begun {
    pub rows: RowCounts,
    /// With those that pad it to the size of a graph.
    pub padded: RowCounts,
    work: Work,
}

enum Work {
    /// An index into the graphs.
    Graphs(usize),
    Launches(Lowered),
}

pub struct GpuExecutable {
    /// These two come first, since dropping them waits for the work that uses the rest.
    stream: Stream,
    conveyor: Conveyor,
    /// For each size of step, one for each leg of the short course.
    graphs: Vec<(usize, Vec<Graph>)>,
    slots: Vec<Slot>,
    next_slot: usize,
    submitted: VecDeque<Submitted>,
    /// How many tokens the last step drew.
    drawn: usize,
    plan: Plan,
    layout: Layout,
    limits: Limits,
    allocations: Allocations,
    library: Arc<Library>,
}

impl GpuExecutable {
    pub fn load(
        Gpu { library, target, fusion, .. }: &Gpu,
        share: &Partition,
        limits: Limits,
    ) -> Result<Self> {
        let (start, context, plan) = (Instant::now(), &library.context, Plan::new(share, *fusion));
        trace!("the plan is\n{plan}");
        let (allocations, mut layout) =
            Allocations::make(context, |allocate| Layout::new(&plan, &limits, target, allocate))?;
        let kernels =
            all_launches(&plan, &layout, &limits)?.into_iter().map(|launch| launch.kernel).collect();
        debug!("allocated after {:.2?}", start.elapsed());
        thread::scope(|scope| {
            let compiled = scope.spawn(|| library.prepare(&kernels));
            let uploaded = upload_weights(library, &plan, &mut layout);
            debug!("uploaded after {:.2?}", start.elapsed());
            uploaded.and(compiled.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
        })?;
        debug!("{} kernels ready after {:.2?}", kernels.len(), start.elapsed());

        let stream = Stream::new(context)?;
        // Steps of generation are padded to a tile's width, and run as graphs. Launching a prompt's kernels
        // one by one takes less time than they do.
        let most = limits.sequences.min(limits.tokens).min(limits.outputs);
        let mut sizes: Vec<_> = Tile::widths().map(|size| size.min(most)).filter(|&size| size > 0).collect();
        sizes.dedup();
        let capture = |size| {
            let shape = Shape::generation(size, layout.groupings.len());
            let legs = lower(&plan, &layout, &shape, OffloadMode::OnHost)?.legs.into_iter();
            // SAFETY: lowering points into the layout, which outlives the graphs.
            let graphs = legs.map(|leg| stream.capture(|| unsafe { library.run(&stream, &leg.launches) }));
            Ok((size, graphs.collect::<Result<_>>()?))
        };
        let graphs = sizes.into_iter().map(capture).collect::<Result<_>>()?;
        let slot = |_| {
            Ok(Slot {
                description: Pinned::new(context, "the step", layout.step_bytes)?,
                results: Pinned::new(
                    context,
                    "the step",
                    size_of::<Results>() + limits.sequences * size_of::<u32>(),
                )?,
                done: Event::new(context)?,
            })
        };
        let slots = (0..QUEUE_DEPTH).map(slot).collect::<Result<_>>()?;
        let (submitted, library) = (VecDeque::new(), library.clone());
        Ok(Self {
            stream,
            conveyor: Conveyor::new(context, layout.loads.clone())?,
            graphs,
            slots,
            next_slot: 0,
            submitted,
            drawn: 0,
            plan,
            layout,
            limits,
            allocations,
            library,
        })
    }

    /// Describes a batch that has been checked. Its legs are then launched in their order, and it is ended.
    pub fn begin(&mut self, batch: &Batch, course: OffloadMode) -> Result<Begun> {
        let draws = batch.spans.iter().filter_map(Span::sample_params).count();
        let is_generation = draws == batch.tokens() && course == OffloadMode::OnHost;
        let graphs = self.graphs.iter().position(|(size, _)| is_generation && draws <= *size);

        let (layout, Slot { description, results, .. }) = (&self.layout, &mut self.slots[self.next_slot]);
        results.bytes()[..size_of::<Results>()].fill(0);
        let (size, bytes) = (graphs.map(|index| self.graphs[index].0), description.bytes());
        let (shape, used) =
            step::describe(batch, size, &layout.groupings, &layout.target, results.address(), bytes);
        // SAFETY: the batch is checked against the limits that the layout was made for, and this slot is not
        // touched again before its step is collected or waited for.
        unsafe { self.stream.upload(layout.step, &bytes[..used])? };
        if course == OffloadMode::Streamed {
            self.conveyor.start()?;
        }
        let work = match graphs {
            Some(index) => Work::Graphs(index),
            None => Work::Launches(lower(&self.plan, layout, &shape, course)?),
        };
        let rows = RowCounts { tokens: batch.tokens(), outputs: batch.output_rows().count() };
        Ok(Begun { rows, padded: shape.rows(), work })
    }

    pub fn launch(&mut self, begun: &Begun, leg: usize) -> Result<()> {
        // SAFETY: the launches point into the layout, for a step within its limits.
        unsafe {
            match &begun.work {
                Work::Graphs(index) => self.stream.replay(&self.graphs[*index].1[leg]),
                Work::Launches(Lowered { legs, .. }) => {
                    self.conveyor.run(&self.library, &self.stream, &legs[leg].launches, &legs[leg].readers)
                }
            }
        }
    }

    /// Leaves the step to be collected.
    pub fn end(&mut self, batch: &Batch, Begun { work, .. }: Begun) -> Result<()> {
        self.stream.record(&self.slots[self.next_slot].done)?;
        let spans = if self.plan.has_logits() { &batch.spans[..] } else { &[] };
        let draws = spans.iter().filter_map(Span::sample_params).count();
        let logits = if let Work::Launches(lowered) = work { lowered.logits } else { 0 };
        self.submitted.push_back(Submitted {
            slot: self.next_slot,
            draws,
            logits,
            wanted: wanted_rows(spans),
        });
        (self.next_slot, self.drawn) = ((self.next_slot + 1) % QUEUE_DEPTH, draws);
        Ok(())
    }

    pub fn wait(&self) -> Result<()> {
        self.stream.wait()
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn boxes(&self) -> Boxes {
        self.layout.boxes
    }

    fn download_logits(&self, step: &Submitted) -> Result<Vec<f32>> {
        let width = self.plan.program.width(self.plan.program.result());
        let mut logits = vec![0.0_f32; step.wanted.iter().map(Range::len).sum::<usize>() * width];
        let mut rest = logits.as_mut_slice();
        for rows in &step.wanted {
            let part = rest.split_off_mut(..rows.len() * width).expect("there is room for all ranges");
            let from = step.logits + (rows.start * width * size_of::<f32>()) as Address;
            self.stream.download(from, bytemuck::cast_slice_mut(part))?;
        }
        gruffle_core::formats::check_finite(&logits).map(|()| logits).map_err(|_| Error::NonFiniteLogits)
    }
}

fn upload_weights(library: &Library, plan: &Plan, layout: &mut Layout) -> Result<()> {
    let runs: Vec<_> = plan.stages.iter().map(|stage| runs(&plan.program, stage, &layout.target)).collect();
    let tables =
        layout.tables.iter().map(|(&table, &address)| Upload::Raw(plan.program.weight(table), address));
    // In the file's order, more or less, which a cold disk reads best.
    let matrices = layout.matrices.iter_mut().map(|(&stage, matrix)| Upload::Matrix(&runs[stage], matrix));
    upload(library, &mut tables.chain(matrices).collect::<Vec<_>>())
}

/// The runs of output rows that spans want as logits.
fn wanted_rows(spans: &[Span]) -> Vec<Range<usize>> {
    let mut end = 0;
    let rows = spans.iter().filter_map(|span| {
        end += span.outputs();
        matches!(span.want, Want::Logits(1..)).then(|| end - span.outputs()..end)
    });
    rows.collect()
}

impl Executable for GpuExecutable {
    fn queue_depth(&self) -> usize {
        QUEUE_DEPTH
    }

    fn submit(&mut self, batch: &Batch) -> Result<()> {
        if self.submitted.len() == QUEUE_DEPTH
            || self.submitted.back().is_some_and(|step| !step.wanted.is_empty())
        {
            return Err(Error::Batch("an earlier step must be collected first".into()));
        }
        batch.check(&self.plan.program, &self.limits, self.drawn)?;
        // Part of a failed step may be queued, and the next one takes the same slot.
        let queued = self.begin(batch, OffloadMode::OnHost).and_then(|begun| {
            self.launch(&begun, 0)?;
            self.end(batch, begun)
        });
        queued.inspect_err(|_| _ = self.stream.wait())
    }

    fn collect(&mut self) -> Result<Outputs> {
        let step = self.submitted.pop_front().ok_or_else(|| Error::Batch("no step was submitted".into()))?;
        let slot = &mut self.slots[step.slot];
        slot.done.wait()?;
        let (faults, tokens) = slot.results.bytes().split_at(size_of::<Results>());
        match bytemuck::pod_read_unaligned(faults) {
            Results { attention_range: 1.., .. } => Err(Error::AttentionRange),
            Results { non_finite_logits: 1.., .. } => Err(Error::NonFiniteLogits),
            _ => {
                let tokens = bytemuck::cast_slice(tokens)[..step.draws].to_vec();
                Ok(Outputs { tokens, logits: self.download_logits(&step)? })
            }
        }
    }

    fn memory(&self) -> usize {
        self.allocations.bytes()
    }
}
