//! Lowers a plan, with its layout, to the launches of a step of some shape. Each family's file looks up its nodes'
//! addresses and calls its launcher.

mod attention;
mod context;
mod elementwise;
mod matmul;
mod moe;
mod recurrent;

use std::mem;
use std::ops::Range;

use gruffle_core::split::OffloadMode;
use gruffle_core::{Limits, Op, Result, RowCounts};

use crate::driver::{Address, Pinned};
use crate::heuristics::matmul::token_counts_covering;
use crate::kernel::Launch;
use crate::kernel::sample::{Sample, SampleKernel};
use crate::launch::elementwise::ElementwiseOutput;
use crate::memory::{Layout, transfer_ranges};
use crate::plan::{FusionPlan, Node, PlannedSegment};
use crate::step::{SpanCounts, StepShape, TaskCounts};
use context::Lowering;

/// A step's launches, segment by segment.
pub struct LoweredStep {
    pub segments: Vec<LoweredSegment>,
    /// Where the launches leave the logits. It is null if another partition computes them.
    pub logits: Address,
}

pub struct LoweredSegment {
    pub launches: Vec<Launch>,
    /// For each streamed matrix in turn, the launches that read it.
    pub streamed_readers: Vec<Range<usize>>,
}

pub fn lower(
    plan: &FusionPlan,
    layout: &Layout,
    shape: &StepShape,
    mode: OffloadMode,
) -> Result<LoweredStep> {
    let mut lowering = Lowering::new(plan, layout, shape);
    let segments =
        plan.segments(mode).iter().map(|segment| lowering.segment(segment)).collect::<Result<_>>()?;
    let logits = if plan.has_logits() { lowering.address(plan.program.result()) } else { 0 };
    Ok(LoweredStep { segments, logits })
}

/// The launches of steps that between them need every kernel that any step within the limits needs.
pub fn covering_launches(plan: &FusionPlan, layout: &Layout, limits: &Limits) -> Result<Vec<Launch>> {
    let attention = vec![TaskCounts { prefill: 1, has_decode: true }; layout.attention_shapes.len()];
    let all_outputs = token_counts_covering(limits.tokens)
        .map(|tokens| RowCounts { tokens, outputs: tokens.min(limits.outputs) });
    let one_output = RowCounts { tokens: limits.tokens, outputs: limits.outputs.min(1) };
    let mut launches = Vec::new();
    for rows in all_outputs.chain([one_output]) {
        let spans = SpanCounts { decode: 1, prefill: usize::from(rows.tokens > 1), longest: rows.tokens };
        let shape = StepShape { rows, samples: 1, spans, attention: attention.clone() };
        for mode in OffloadMode::ALL {
            launches
                .extend(lower(plan, layout, &shape, mode)?.segments.into_iter().flat_map(|it| it.launches));
        }
    }
    Ok(launches)
}

impl Lowering<'_> {
    /// A segment first fetches what it receives, and copies out each value that it sends as soon as that is made.
    fn segment(&mut self, segment: &PlannedSegment) -> Result<LoweredSegment> {
        let Self { plan, layout, shape, .. } = *self;
        let staged = |buffer: Pinned, range: Range<usize>| {
            buffer.address + (range.start * size_of::<f32>()) as Address
        };
        for (value, range) in transfer_ranges(&plan.program, shape.rows, &segment.receives) {
            self.push(self.output(value).copy(staged(layout.transfers.received, range)));
        }
        let mut streamed_readers = Vec::new();
        for index in segment.nodes.clone() {
            let first = self.launches.len();
            self.node(index)?;
            if layout.weights.matrices.contains_key(&index) && plan.is_streamed(index) {
                streamed_readers.push(first..self.launches.len());
            }
            for (value, range) in transfer_ranges(&plan.program, shape.rows, &segment.sends) {
                if plan.nodes[index].writes().contains(&value) {
                    let to = ElementwiseOutput {
                        address: staged(layout.transfers.sent, range),
                        ..self.output(value)
                    };
                    self.push(to.copy(self.address(value)));
                }
            }
        }
        if plan.has_logits() && segment.nodes.end == plan.nodes.len() {
            self.sample();
        }
        Ok(LoweredSegment { launches: mem::take(&mut self.launches), streamed_readers })
    }

    fn node(&mut self, index: usize) -> Result<()> {
        match self.plan.nodes[index] {
            Node::Unfused { op: Op::Elsewhere, .. } => {}
            Node::Unfused { op: Op::Conv { .. }, out } => recurrent::conv(self, out),
            Node::Unfused { op: op @ (Op::Route { .. } | Op::ExpertScale { .. }), out } => {
                moe::unfused(self, op, out)
            }
            Node::Unfused { op, out } => elementwise::lower(self, index, op, out),
            Node::Matmul { prologue, epilogue } => matmul::lower(self, index, prologue, epilogue)?,
            Node::Scan(scan) => recurrent::scan(self, scan),
            Node::GroupNorm { x, norm, gate, out } => recurrent::group_norm(self, x, norm, gate, out),
            Node::Moe(node) => moe::lower(self, index, node),
            Node::StoreHeads { queries, keys_and_values, cache } => {
                attention::store(self, queries, keys_and_values, cache)
            }
            Node::Attention { cache, out, fused } => attention::attend(self, cache, out, fused),
        }
        Ok(())
    }

    fn sample(&mut self) {
        let step = &self.layout.step;
        let logits = self.plan.program.result();
        // A partition without the embedding is given ids that need no looking up.
        let ids =
            if self.layout.weights.tables.is_empty() { self.in_step(self.shape.ids()) } else { step.ids };
        let arguments = Sample {
            step: step.description,
            logits: self.address(logits),
            ids,
            sampled: step.sampled,
            vocabulary: self.plan.program.width(logits) as i64,
        };
        self.push(Launch::new(SampleKernel, self.shape.samples, arguments));
    }
}
