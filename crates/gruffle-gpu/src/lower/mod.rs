//! Turns a plan into the launches of a step of some shape.

mod attention;
mod experts;
mod recurrent;

use std::mem;
use std::ops::Range;

use gruffle_core::split::OffloadMode;
use gruffle_core::{Limits, Op, Result, Value, WeightId};

use crate::driver::Address;
use crate::kernel::args::{self, pack};
use crate::kernel::{BLOCK_COLUMNS, Epilogue, Kernel, Launch};
use crate::layout::{Layout, padded_head};
use crate::plan::{Norm, Plan, Sink, Source, Stage, Stretch};
use crate::projection::{Input, Output, Projector};
use crate::recurrent::group_norm;
use crate::step::{Lengths, Shape};

/// A step's launches, leg by leg, and where they leave the logits.
pub struct Lowered {
    pub legs: Vec<LoweredLeg>,
    pub logits: Address,
}

pub struct LoweredLeg {
    pub launches: Vec<Launch>,
    /// The launches of each stage whose matrix is streamed.
    pub readers: Vec<Range<usize>>,
}

pub fn lower(plan: &Plan, layout: &Layout, shape: &Shape, course: OffloadMode) -> Result<Lowered> {
    let mut step = Lowering { plan, layout, shape, buffers: layout.buffers.clone(), launches: Vec::new() };
    let legs = plan.legs(course).iter().map(|leg| step.leg(leg)).collect::<Result<_>>()?;
    Ok(Lowered { legs, logits: if plan.has_logits() { step.at(plan.program.result()) } else { 0 } })
}

/// The launches of steps that between them need every kernel that any step within the limits needs.
pub fn all_launches(plan: &Plan, layout: &Layout, limits: &Limits) -> Result<Vec<Launch>> {
    let attention = vec![(1, true); layout.groupings.len()];
    let same = Projector::token_counts(limits.tokens).map(|tokens| (tokens, tokens.min(limits.outputs)));
    let mut launches = Vec::new();
    for (tokens, outputs) in same.chain([(limits.tokens, limits.outputs.min(1))]) {
        let lengths = Lengths { single: 1, long: usize::from(tokens > 1), longest: tokens };
        let shape = Shape { tokens, outputs, draws: 1, lengths, attention: attention.clone() };
        for course in OffloadMode::ALL {
            launches
                .extend(lower(plan, layout, &shape, course)?.legs.into_iter().flat_map(|leg| leg.launches));
        }
    }
    Ok(launches)
}

struct Lowering<'a> {
    plan: &'a Plan,
    layout: &'a Layout,
    shape: &'a Shape,
    buffers: Vec<Address>,
    launches: Vec<Launch>,
}

impl Lowering<'_> {
    fn leg(&mut self, leg: &Stretch) -> Result<LoweredLeg> {
        let (plan, boxes, rows) = (self.plan, self.layout.boxes, self.shape.rows());
        let address =
            |mailbox: Address, place: Range<usize>| mailbox + (place.start * size_of::<f32>()) as Address;
        for (value, place) in rows.places(&plan.program, &leg.receives) {
            self.copy(value, address(boxes.inbox, place), self.at(value));
        }
        let mut readers = Vec::new();
        for index in leg.stages.clone() {
            let first = self.launches.len();
            self.stage(index)?;
            if self.layout.matrices.contains_key(&index) && plan.is_streamed(index) {
                readers.push(first..self.launches.len());
            }
            for (value, place) in rows.places(&plan.program, &leg.sends) {
                if plan.stages[index].writes().contains(&value) {
                    self.copy(value, self.at(value), address(boxes.outbox, place));
                }
            }
        }
        if plan.has_logits() && leg.stages.end == plan.stages.len() {
            self.sample();
        }
        Ok(LoweredLeg { launches: mem::take(&mut self.launches), readers })
    }

    fn stage(&mut self, index: usize) -> Result<()> {
        match self.plan.stages[index] {
            Stage::Alone { op, out } => self.alone(index, op, out),
            Stage::Project { source, sink } => self.project(index, source, sink)?,
            Stage::Recur(recur) => self.recur(recur),
            Stage::GroupNorm { x, norm, gate, out } => self.group_norm(x, norm, gate, out),
            Stage::Mix(mixing) => self.mix(index, mixing),
            Stage::Store { queries, cached, cache } => self.store(queries, cached, cache),
            Stage::Attend { cache, out, packed } => self.attend(cache, out, packed),
        }
        Ok(())
    }

    fn sample(&mut self) {
        let (layout, result) = (self.layout, self.plan.program.result());
        // Without an embedding to look them up, the step's ids are final.
        let ids = if layout.tables.is_empty() { self.in_step(self.shape.ids()) } else { layout.ids };
        let vocabulary = self.plan.program.width(result) as i64;
        self.push(
            Kernel::Sample,
            self.shape.draws,
            pack![layout.step, self.at(result), ids, layout.drawn, vocabulary],
        );
    }

    /// Either end may be pinned memory.
    fn copy(&mut self, value: Value, from: Address, to: Address) {
        self.fill_at(Kernel::Scale, value, to, pack![from, 1_f32, 0_u32]);
    }

    fn at(&self, value: Value) -> Address {
        self.buffers[self.plan.buffers.of(value)]
    }

    fn in_step(&self, offset: usize) -> Address {
        self.layout.step + offset as Address
    }

    fn rows(&self, value: Value) -> usize {
        self.shape.rows().of(self.plan.program.rows(value))
    }

    fn push(&mut self, kernel: Kernel, blocks: usize, arguments: Vec<u8>) {
        self.extend([Launch { kernel, blocks, arguments }]);
    }

    fn extend(&mut self, launches: impl IntoIterator<Item = Launch>) {
        self.launches.extend(launches.into_iter().filter(|launch| launch.blocks > 0));
    }

    /// Null for none.
    fn floats(&self, weight: Option<WeightId>) -> Address {
        weight.map_or(0, |weight| self.layout.floats[&weight])
    }

    fn input(&self, x: Value, norm: Option<Norm>) -> Input {
        let (gains, epsilon) =
            (self.floats(norm.map(|norm| norm.gain)), norm.map_or(0.0, |norm| norm.epsilon));
        Input::Rows { rows: self.at(x), gains, epsilon }
    }

    /// Launches a kernel whose first argument is `Rows`.
    fn fill(&mut self, kernel: Kernel, out: Value, inputs: Vec<u8>) {
        self.fill_at(kernel, out, self.at(out), inputs);
    }

    fn fill_at(&mut self, kernel: Kernel, out: Value, to: Address, inputs: Vec<u8>) {
        let width = self.plan.program.width(out);
        let arguments = [pack![args::Rows { out: to, width: width as i64 }], inputs].concat();
        self.push(kernel, self.rows(out) * width.div_ceil(BLOCK_COLUMNS), arguments);
    }

    fn alone(&mut self, index: usize, op: Op, out: Value) {
        let (program, layout, rows) = (&self.plan.program, self.layout, self.rows(out));
        let width = program.width(out);
        let (kernel, inputs) = match op {
            Op::Route { logits, weights, scoring, experts } => {
                let kernel =
                    Kernel::Route { scoring, threads: experts.count.next_multiple_of(layout.target.lanes) };
                let addresses = [
                    self.at(out),
                    self.at(logits),
                    layout.floats[&weights.bias],
                    layout.floats[&weights.gain],
                ];
                return self.push(
                    kernel,
                    rows,
                    pack![addresses, [experts.count as i32, experts.chosen as i32]],
                );
            }
            Op::RmsNorm { x, gain, epsilon } => {
                let arguments = pack![self.at(out), self.at(x), layout.floats[&gain], width as i32, epsilon];
                return self.push(Kernel::RmsNorm, rows, arguments);
            }
            // If all rows are outputs, the two buffers need only trade names. Either has room for this step.
            Op::SelectOutputs { x } if rows == self.shape.tokens && self.plan.buffers.ends_at(x, index) => {
                return self.buffers.swap(self.plan.buffers.of(x), self.plan.buffers.of(out));
            }
            Op::SelectOutputs { x } => {
                (Kernel::Select, pack![self.at(x), self.in_step(self.shape.output_rows())])
            }
            Op::Embed { table } => (
                Kernel::Embed(program.weight(table).kind),
                pack![layout.tables[&table], self.in_step(self.shape.ids()), layout.drawn, layout.ids],
            ),
            Op::Add { a, b } => (Kernel::Add, pack![self.at(a), self.at(b)]),
            Op::Glu { gate, up, activation } => (Kernel::Glu(activation), pack![self.at(gate), self.at(up)]),
            Op::Rope { x, rope } => {
                let (shape, places) = (&program.ropes()[rope.0], self.in_step(self.shape.places(0)));
                (
                    Kernel::Turn(shape.pairing),
                    pack![self.at(x), places, layout.ropes[rope.0], shape.head_size as i64],
                )
            }
            Op::Columns { x, runs } => {
                let first = self.at(x) + (runs.start * size_of::<f32>()) as Address;
                (Kernel::Columns, pack![first, [runs.length as i32, runs.period as i32]])
            }
            Op::Bias { x, bias } => (Kernel::Bias, pack![self.at(x), layout.floats[&bias]]),
            Op::Scale { x, factor } => (Kernel::Scale, pack![self.at(x), factor, 0_u32]),
            Op::ExpertScale { x, route, factors } => {
                let chosen = program.width(route) / 2;
                let sizes = [(program.width(x) / chosen) as i32, chosen as i32];
                (Kernel::ScaleParts, pack![self.at(x), self.at(route), layout.floats[&factors], sizes])
            }
            Op::SoftCap { x, cap } => (Kernel::SoftCap, pack![self.at(x), cap, 0_u32]),
            Op::Conv { .. } => return self.convolve(out),
            Op::Elsewhere => return,
            Op::Attention { .. }
            | Op::SharedAttention { .. }
            | Op::ExpertMatmul { .. }
            | Op::Combine { .. }
            | Op::Matmul { .. }
            | Op::GroupNorm { .. }
            | Op::Scan { .. }
            | Op::Delta { .. } => {
                unreachable!("these have stages of their own")
            }
        };
        self.fill(kernel, out, inputs);
    }

    fn group_norm(&mut self, x: Value, Norm { gain, epsilon }: Norm, gate: Option<Value>, out: Value) {
        let (layout, gains) = (self.layout, self.plan.program.weight(gain));
        let addresses =
            [self.at(out), self.at(x), gate.map_or(0, |gate| self.at(gate)), layout.floats[&gain]];
        let counts = [self.rows(out) * gains.rows(), gains.rows(), gains.columns()];
        self.extend([group_norm(addresses, counts, epsilon, &layout.target)]);
    }

    fn project(&mut self, index: usize, source: Source, sink: Sink) -> Result<()> {
        let (program, layout) = (&self.plan.program, self.layout);
        let (Source::Rows { x, .. } | Source::Packed(x)) = source;
        let (matrix, tokens) = (&layout.matrices[&index], self.rows(x));
        if tokens == 0 {
            return Ok(());
        }
        let input = match source {
            Source::Rows { norm, .. } => self.input(x, norm),
            Source::Packed(_) if matches!(program.op(x), Op::Glu { .. }) => Input::Packed(layout.gated),
            Source::Packed(_) => Input::Packed(layout.attended),
        };
        let output = match sink {
            Sink::Rows { out, .. } => Output::rows(self.at(out), program.width(out), false),
            Sink::Parts(parts) => {
                let outs: Vec<_> =
                    parts.values().into_iter().map(|out| (self.at(out), program.width(out))).collect();
                Output::parts(&outs, matrix)
            }
            Sink::Add { out, .. } => Output::rows(self.at(out), program.width(out), true),
            Sink::Glu { activation, out, .. } => {
                Output::glu(activation, matrix, &layout.gated, program.width(out), tokens)
            }
            Sink::Attention { rope, cache, .. } => {
                let (key_start, value_start) = (matrix.starts[1] as i32, matrix.starts[2] as i32);
                let arguments = args::ToAttention {
                    heads: self.heads(cache),
                    rope: layout.ropes[rope.0],
                    key_start,
                    value_start,
                };
                Output::new(
                    Epilogue::Attention { head: padded_head(&program.caches()[cache.0]) },
                    pack![arguments],
                )
            }
        };
        self.launches.extend(layout.projector.launches(matrix, input, output, tokens)?);
        Ok(())
    }
}
