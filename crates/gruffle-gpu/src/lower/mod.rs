//! Lowers a plan, with its layout, to the launches of a step of some shape. Each family's file looks up its nodes'
//! addresses and calls its launcher.

mod attention;
mod context;
mod elementwise;
mod expert_cache;
mod matmul;
mod moe;
mod recurrent;

use std::convert::Infallible;
use std::mem;
use std::ops::Range;

use gruffle_core::split::OffloadMode;
use gruffle_core::{Limits, Op, Pass, Result, RowCounts};

use crate::driver::{Address, Pinned};
use crate::heuristics::attention::AttentionShape;
use crate::heuristics::matmul::token_counts_covering;
use crate::kernel::Launch;
use crate::kernel::prologue::ResidualRows;
use crate::launch::elementwise::ElementwiseOutput;
use crate::launch::matmul::{Gemv, RowSource};
use crate::launch::residency::alternate_halves;
use crate::memory::{Layout, transfer_ranges};
use crate::plan::{FusionPlan, Node, PlannedSegment};
use crate::step::{SpanCounts, StepShape, TaskCounts, graph_tokens};
use context::Lowering;
pub use context::Pause;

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
    pub pauses: Vec<Pause>,
}

/// This cannot fail, so a program that has a layout, and with it a memory plan, runs.
pub fn lower(plan: &FusionPlan, layout: &Layout, shape: &StepShape, mode: OffloadMode) -> LoweredStep {
    let mut lowering = Lowering::new(plan, layout, shape);
    let Ok(segments) = plan
        .segments_of(shape.pass, mode)
        .iter()
        .map(|segment| lowering.segment(segment, |_| Ok(())))
        .collect::<Result<_, Infallible>>();
    let logits = if plan.has_logits() { lowering.logits() } else { 0 };
    LoweredStep { segments, logits }
}

/// Lowers a step of a whole program, and gives its launches to `run` in parts that double in size. The GPU then works on
/// the first while the host lowers the rest. Returns the address of the logits.
pub fn lower_in_parts(
    plan: &FusionPlan,
    layout: &Layout,
    shape: &StepShape,
    mut run: impl FnMut(&[Launch]) -> Result<()>,
) -> Result<Address> {
    let mut lowering = Lowering::new(plan, layout, shape);
    let mut part_size = 8;
    let rest = lowering.segment(&plan.segments_of(shape.pass, OffloadMode::OnHost)[0], |launches| {
        if launches.len() < part_size {
            return Ok(());
        }
        part_size *= 2;
        alternate_halves(launches, &layout.target);
        run(&mem::take(launches))
    })?;
    run(&rest.launches)?;
    Ok(lowering.logits())
}

/// The launches of steps that between them need every kernel that any step within the limits needs.
pub fn covering_launches(plan: &FusionPlan, layout: &Layout, limits: &Limits) -> Vec<Launch> {
    let has_decode = |shape: &AttentionShape| shape.is_latent || !layout.target.is_invariant;
    let tasks = |shape| TaskCounts { prefill: 1, has_decode: has_decode(shape) };
    let attention = Vec::from_iter(layout.format.attention.iter().map(tasks));
    let all_outputs = token_counts_covering(limits.tokens)
        .map(|tokens| RowCounts { tokens, outputs: tokens.min(limits.outputs) });
    let one_output = RowCounts { tokens: limits.tokens, outputs: limits.outputs.min(1) };
    let shapes = all_outputs.chain([one_output]).map(|rows| {
        let prefill = usize::from(rows.tokens > 1);
        let spans = SpanCounts { decode: 1, prefill, longest: rows.tokens, has_drafts: false };
        StepShape { pass: Pass::Model, rows, samples: 1, spans, attention: attention.clone() }
    });
    let decode = |sequences| StepShape::decode(sequences, attention.len());
    let with_drafts = (limits.drafts > 0)
        .then(|| StepShape { spans: SpanCounts { has_drafts: true, ..decode(1).spans }, ..decode(1) });
    let head_sizes = token_counts_covering(graph_tokens(limits.sequences, limits));
    let of_head =
        head_sizes.filter(|_| plan.head.is_some()).map(|size| StepShape { pass: Pass::Head, ..decode(size) });
    let mut launches = Vec::from_iter(layout.expert_cache.iter().map(|cache| cache.workspace.take_uses(0)));
    for shape in shapes.chain(with_drafts).chain(of_head) {
        for mode in OffloadMode::ALL {
            launches
                .extend(lower(plan, layout, &shape, mode).segments.into_iter().flat_map(|it| it.launches));
        }
    }
    launches
}

impl<'a> Lowering<'a> {
    /// A segment first fetches what it receives, and copies out each value that it sends as soon as that is made.
    /// After each node, `take` may remove the launches so far.
    fn segment<E>(
        &mut self,
        segment: &PlannedSegment,
        mut take: impl FnMut(&mut Vec<Launch>) -> Result<(), E>,
    ) -> Result<LoweredSegment, E> {
        let Self { plan, layout, shape, .. } = *self;
        let staged = |buffer: Pinned, range: Range<usize>| {
            buffer.address + (range.start * size_of::<f32>()) as Address
        };
        for (value, range) in transfer_ranges(&plan.program, shape.rows, &segment.receives) {
            self.push(self.output(value).copy(staged(layout.transfers.received, range)));
        }
        let mut streamed_readers = Vec::new();
        self.settled_route = None;
        let mut index = segment.nodes.start;
        while index < segment.nodes.end {
            let first = self.launches.len();
            expert_cache::before(self, index);
            let lowered = index..index + self.nodes_from(index);
            expert_cache::after(self, lowered.end - 1);
            if layout.weights.matrices.contains_key(&index) && plan.is_streamed(index) {
                streamed_readers.push(first..self.launches.len());
            }
            for (value, range) in transfer_ranges(&plan.program, shape.rows, &segment.sends) {
                if plan.nodes[lowered.clone()].iter().any(|node| node.writes().contains(&value)) {
                    let to = ElementwiseOutput {
                        address: staged(layout.transfers.sent, range),
                        ..self.output(value)
                    };
                    self.push(to.copy(self.address(value)));
                }
            }
            take(&mut self.launches)?;
            index = lowered.end;
        }
        if plan.has_logits() && segment.nodes.end == plan.end_of(shape.pass) {
            self.end_pass();
        }
        let mut launches = mem::take(&mut self.launches);
        alternate_halves(&mut launches, &layout.target);
        Ok(LoweredSegment { launches, streamed_readers, pauses: mem::take(&mut self.pauses) })
    }

    /// Lowers a node, and the next too if their GEMVs can share a launch or their GEMMs an input. Returns how many it lowered.
    fn nodes_from(&mut self, index: usize) -> usize {
        let Self { plan, layout, .. } = *self;
        let is_paired = plan.pairs.contains(&index) && !plan.is_streamed(index);
        let Some(first) = self.gemv(index) else {
            if is_paired && matmul::gemm_pair(self, index).is_some() {
                return 2;
            }
            self.node(index);
            return 1;
        };
        let Some(mut second) = is_paired.then(|| self.gemv(index + 1)).flatten() else {
            self.push(first.launch(&layout.target));
            return 1;
        };
        // The second cannot wait for a residual update that the first stores, so it computes that too.
        if let (RowSource::Residual(rows), RowSource::Plain(x)) = (first.input.source, second.input.source)
            && rows.out == x
        {
            second.input.source = RowSource::Residual(ResidualRows { out: 0, ..rows });
        }
        self.push(first.launch_beside(second, &layout.target));
        2
    }

    /// The node as a GEMV, if it is one in this step.
    fn gemv(&mut self, index: usize) -> Option<Gemv<'a>> {
        let node = self.plan.nodes[index];
        let (prologue, epilogue) =
            node.matmul().filter(|(prologue, _)| self.is_gemv(index, prologue.value()))?;
        Some(match node {
            Node::Moe(node) => moe::gemv(self, index, node),
            _ => matmul::gemv(self, index, prologue, epilogue),
        })
    }

    /// Lowers a node that is no GEMV.
    fn node(&mut self, index: usize) {
        let node = self.plan.nodes[index];
        if node.matmul().is_some_and(|(prologue, _)| self.rows(prologue.value()) == 0) {
            return;
        }
        match node {
            Node::Unfused { op: Op::Elsewhere, .. } => {}
            Node::Unfused { op: Op::Conv { .. }, out } => recurrent::conv(self, out),
            Node::Unfused { op: op @ (Op::Route { .. } | Op::ExpertScale { .. }), out } => {
                moe::unfused(self, op, out)
            }
            Node::Unfused { op, out } => elementwise::lower(self, index, op, out),
            Node::Matmul { prologue, epilogue } => matmul::gemm(self, index, prologue, epilogue),
            Node::Residual(residual) => matmul::residual(self, residual),
            Node::Scan(scan) => recurrent::scan(self, scan),
            Node::GroupNorm { x, norm, gate, out } => recurrent::group_norm(self, x, norm, gate, out),
            Node::Moe(node) => moe::grouped_gemm(self, index, node),
            Node::Combine { x, route, addends, out } => {
                moe::unfused_combine(self, index, [x, route], addends, out)
            }
            Node::StoreHeads { queries, keys_and_values, cache } => {
                attention::store(self, queries, keys_and_values, cache)
            }
            Node::StoreLatents { queries, keys, cache } => {
                attention::store_latents(self, queries, keys, cache)
            }
            Node::Attention { cache, out, fused } => attention::attend(self, index, cache, out, fused),
        }
    }

    fn logits(&self) -> Address {
        self.address(self.plan.program.logits(self.shape.pass))
    }

    /// Keeps the hidden states for a head's next step, and samples.
    fn end_pass(&mut self) {
        let step = &self.layout.step;
        if let Some(hidden) = self.plan.program.hidden(self.shape.pass) {
            self.push(
                ElementwiseOutput { address: step.hidden, ..self.output(hidden) }.copy(self.address(hidden)),
            );
        }
        // A partition without the embedding is given ids that need no looking up.
        let ids =
            if self.layout.weights.tables.is_empty() { self.in_step(self.shape.ids()) } else { step.ids };
        self.extend(self.layout.sample.launches(step.description, self.logits(), ids, self.shape.samples));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use gruffle_core::TensorType::{F32, Q8_0};
    use gruffle_core::split::Partition;
    use gruffle_core::{Activation, Attention, ProgramBuilder, RouteWeights, Scoring, Tensor};

    use super::*;
    use crate::kernel::Kernel;
    use crate::memory::DryRun;
    use crate::target::{H100, Target, Tier};

    fn zeros(name: &str, kind: gruffle_core::TensorType, shape: &[usize]) -> Tensor {
        Tensor::new(name, shape, kind, vec![0; kind.bytes(shape).unwrap()])
    }

    /// Attention with norms of heads, and then a mixture of few experts, whose tiles change soonest.
    fn plan() -> FusionPlan {
        let mut b = ProgramBuilder::default();
        let x = b.embed(&zeros("table", F32, &[256, 1]));
        let heads = b.group_norm(x, &zeros("gains", F32, &[64, 4]), 1e-5);
        let attended = b.attention(heads, x, x, Attention::new(4, 4, 64));
        let x = b.matmul(attended, &zeros("output", Q8_0, &[256, 256]));
        let x = b.select_outputs(x);
        let logits = b.matmul(x, &zeros("router", F32, &[256, 6]));
        let numbers = zeros("numbers", F32, &[6]);
        let route = b.route(logits, RouteWeights { bias: &numbers, gain: &numbers }, Scoring::Softmax, 2);
        let bank = zeros("bank", Q8_0, &[256, 256, 6]);
        let [gate, up] = [(); 2].map(|()| b.expert_matmul(x, route, &bank, None));
        let gated = b.glu(gate, up, Activation::Silu);
        let parts = b.expert_matmul(gated, route, &bank, None);
        let result = b.combine(parts, route);
        FusionPlan::new(&Partition::whole(&b.finish(result)), true)
    }

    fn limits() -> Limits {
        Limits {
            tokens: 300,
            sequences: 20,
            outputs: 20,
            context: 64,
            pages: 20,
            window_pages: 0,
            slots: 0,
            adjustments: 0,
            drafts: 0,
        }
    }

    fn decode(plan: &FusionPlan, sequences: usize) -> Vec<Launch> {
        let layout = Layout::new(plan, &limits(), &H100, &mut DryRun::default()).unwrap();
        let shape = StepShape::decode(sequences, layout.format.attention.len());
        lower(plan, &layout, &shape, OffloadMode::OnHost).segments.remove(0).launches
    }

    #[test]
    fn experts_take_the_larger_half_of_an_sm_and_their_neighbours_never_do() {
        let launches = decode(&plan(), 1);
        let gemvs = launches.iter().filter(|launch| matches!(launch.kernel, Kernel::Gemv(_)));
        // These are the output projection, the router, gate and up, and down.
        assert_eq!(Vec::from_iter(gemvs.map(|launch| launch.takes_larger_half)), [true, false, true, false]);
    }

    #[test]
    fn a_step_in_parts_has_the_launches_of_a_whole_one() {
        let plan = plan();
        let layout = Layout::new(&plan, &limits(), &H100, &mut DryRun::default()).unwrap();
        let key = |launch: &Launch| (launch.kernel.clone(), launch.blocks, launch.arguments.to_bytes());
        let mut parts = Vec::new();
        let run = |launches: &[Launch]| {
            parts.push(Vec::from_iter(launches.iter().map(key)));
            Ok(())
        };
        lower_in_parts(&plan, &layout, &StepShape::decode(16, 1), run).unwrap();
        assert!(parts.len() > 1 && parts.concat() == Vec::from_iter(decode(&plan, 16).iter().map(key)));
    }

    #[test]
    fn two_gemms_of_one_input_share_its_conversion() {
        let mut b = ProgramBuilder::default();
        let x = b.embed(&zeros("table", F32, &[256, 1]));
        let [first, second] = [F32, Q8_0].map(|kind| b.matmul(x, &zeros(kind.name(), kind, &[256, 256])));
        let product = b.glu(first, second, Activation::Silu);
        let result = b.select_outputs(product);
        let launches = decode(&FusionPlan::new(&Partition::whole(&b.finish(result)), true), 16);
        let count = |name| launches.iter().filter(|it| format!("{:?}", it.kernel).contains(name)).count();
        assert_eq!([count("NormToF16"), count("WgmmaGemm")], [1, 2]);
    }

    #[test]
    fn no_step_needs_a_kernel_that_loading_did_not_compile() {
        let limits = limits();
        let plan = plan();
        for tier in [Tier::Wgmma, Tier::Mma] {
            let layout = Layout::new(&plan, &limits, &Target::new(tier, 28), &mut DryRun::default()).unwrap();
            let covering = covering_launches(&plan, &layout, &limits);
            let compiled: HashSet<_> = covering.into_iter().map(|launch| launch.kernel).collect();
            for tokens in (1..=20).chain([33, 100, 257]) {
                for (outputs, prefill) in
                    (0..=tokens.min(20)).flat_map(|outputs| [(outputs, 0), (outputs, 1)])
                {
                    let spans = SpanCounts { decode: 1, prefill, longest: tokens, has_drafts: false };
                    let shape = StepShape {
                        rows: RowCounts { tokens, outputs },
                        spans,
                        ..StepShape::decode(outputs, 1)
                    };
                    let lowered = lower(&plan, &layout, &shape, OffloadMode::OnHost);
                    for launch in &lowered.segments[0].launches {
                        assert!(
                            tokens == prefill || compiled.contains(&launch.kernel),
                            "{shape:?}: {:?}",
                            launch.kernel
                        );
                    }
                }
            }
        }
    }
}
