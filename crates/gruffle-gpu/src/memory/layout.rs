//! The addresses of all that a plan needs. Each family sizes its own workspace, which all of its nodes share.

use gruffle_core::{Limits, Op, Result, RowCounts};

use super::expert_cache::CacheLayout;
use super::gemv_limits::gemv_limits;
use super::resident::ResidentWeights;
use super::staging::{StepBuffers, TransferBuffers};
use crate::driver::{Address, Allocator, Fill, Purpose};
use crate::heuristics::attention;
use crate::heuristics::matmul::GEMV_MAX_TOKENS;
use crate::heuristics::moe::{self, MoeTiling};
use crate::heuristics::recurrent::check_conv;
use crate::launch::attention::{AttentionWorkspace, kv_cache_bytes};
use crate::launch::matmul::{ActivationWidths, FusedActivations, MatmulWorkspace};
use crate::launch::moe::{MoeSizes, MoeWorkspace};
use crate::launch::recurrent::Convolution;
use crate::launch::sample::SampleWorkspace;
use crate::plan::{Epilogue, FusedScan, FusionPlan, MoeNode, Node, Prologue, Routing};
use crate::step::StepFormat;
use crate::target::Target;

pub struct Layout {
    pub target: Target,
    pub weights: ResidentWeights,
    pub expert_cache: Option<CacheLayout>,
    /// For each node, the most tokens with which it runs as a GEMV.
    pub gemv_limits: Vec<usize>,
    /// The address of each of the plan's buffers.
    pub buffers: Vec<Address>,
    /// The KV cache of each attention layer.
    pub kv_caches: Vec<Address>,
    /// All slots of each recurrent op.
    pub states: Vec<Address>,
    /// Each scan's records of drafts, for all slots. It is null for other recurrent ops.
    pub draft_records: Vec<Address>,
    /// The most drafts in a span.
    pub max_drafts: usize,
    pub format: StepFormat,
    pub step: StepBuffers,
    /// Room for a given row of each token.
    pub given_rows: Address,
    pub transfers: TransferBuffers,

    pub matmul: MatmulWorkspace,
    /// Where a dense GLU leaves its result for the next matmul.
    pub glu_out: FusedActivations,
    pub attention: AttentionWorkspace,
    /// This is none if the plan has no experts.
    pub moe: Option<MoeWorkspace>,
    /// The same for matmuls by head, which have many more and narrower rows than experts do.
    pub heads: Option<MoeWorkspace>,
    /// The workspace of the chunked scans.
    pub scan_chunks: Address,
    pub sample: SampleWorkspace,
}

impl Layout {
    pub fn new(
        plan: &FusionPlan,
        limits: &Limits,
        target: &Target,
        allocator: &mut dyn Allocator,
    ) -> Result<Self> {
        check_supported(plan)?;
        let target = &Target { is_invariant: plan.program.is_invariant(), ..*target };
        let layers = plan.program.caches();
        let format = StepFormat::new(&plan.program, limits, target);
        let vocabulary = plan.program.width(plan.program.result());
        let mut weights = ResidentWeights::allocate(plan, target, allocator)?;
        let expert_cache = CacheLayout::allocate(plan, limits, &mut weights, allocator)?;
        let (activation_widths, glu_width) = dense_widths(plan, &weights, target);
        let [moe_sizes, head_sizes] =
            [false, true].map(|by_head| moe_sizes(plan, &weights, limits, target, by_head));
        let buffer_floats =
            plan.buffers.shapes.iter().map(|&(rows, width)| RowCounts::max(limits).of(rows) * width);
        Ok(Self {
            target: *target,
            gemv_limits: gemv_limits(plan, &weights.matrices, target),
            weights,
            expert_cache,
            buffers: buffer_floats
                .map(|floats| allocator.scratch::<f32>(Purpose::ACTIVATIONS, floats))
                .collect::<Result<_>>()?,
            step: StepBuffers::allocate(&format, &plan.program, limits, allocator)?,
            format,
            given_rows: allocator
                .scratch::<f32>(Purpose::ACTIVATIONS, limits.tokens * plan.program.given_width())?,
            transfers: TransferBuffers::allocate(plan, limits, allocator)?,
            matmul: MatmulWorkspace::allocate(target, limits.tokens, activation_widths, allocator)?,
            glu_out: FusedActivations::for_glu(target, limits.tokens, GEMV_MAX_TOKENS, glu_width, allocator)?,
            attention: AttentionWorkspace::allocate(layers, limits.tokens, target, allocator)?,
            moe: moe_sizes.map(|sizes| MoeWorkspace::allocate(sizes, target, allocator)).transpose()?,
            heads: head_sizes.map(|sizes| MoeWorkspace::allocate(sizes, target, allocator)).transpose()?,
            scan_chunks: allocator.scratch::<u8>(Purpose::ACTIVATIONS, scan_bytes(plan, limits, target))?,
            sample: SampleWorkspace::allocate(vocabulary, limits.outputs, target, allocator)?,
            draft_records: allocate_records(plan, limits, allocator)?,
            max_drafts: limits.drafts,
            states: slot_bytes(plan, limits.drafts)
                .into_iter()
                .map(|bytes| allocator.scratch::<u8>(Purpose::RecurrentState, bytes * limits.slots))
                .collect::<Result<_>>()?,
            // Attention multiplies masked positions by zero, so a cache must never hold NaN.
            kv_caches: layers
                .iter()
                .map(|layer| allocator.allocate(Purpose::KvCache, kv_cache_bytes(layer, limits), Fill::Zeros))
                .collect::<Result<_>>()?,
        })
    }
}

fn scans(plan: &FusionPlan) -> impl Iterator<Item = &FusedScan> {
    plan.nodes.iter().filter_map(|node| if let Node::Scan(scan) = node { Some(scan) } else { None })
}

/// Refuses shapes that are beyond the kernels, before anything is allocated.
fn check_supported(plan: &FusionPlan) -> Result<()> {
    plan.program.caches().iter().try_for_each(attention::check)?;
    scans(plan).try_for_each(|fused| fused.scan.shape.check())?;
    plan.program.ops().try_for_each(|(_, op)| match op {
        Op::Route { experts, groups, .. } => moe::check(experts.count, groups.count),
        Op::HeadMatmul { heads, .. } => moe::check(heads, 1),
        Op::Conv { weight, .. } => check_conv(plan.program.weight(weight).columns()),
        _ => Ok(()),
    })
}

/// The widest activations of the matmuls without experts, and the widest result of their GLUs.
fn dense_widths(plan: &FusionPlan, weights: &ResidentWeights, target: &Target) -> (ActivationWidths, usize) {
    let mut widths = ActivationWidths::default();
    let mut glu_width = 0;
    for (&index, matrix) in &weights.matrices {
        let Node::Matmul { prologue, epilogue } = plan.nodes[index] else { continue };
        widths.include(matrix, matches!(prologue, Prologue::Fused(_)), target);
        if let Epilogue::Glu { out, .. } = epilogue {
            glu_width = plan.program.width(out).max(glu_width);
        }
    }
    (widths, glu_width)
}

fn moe_sizes(
    plan: &FusionPlan,
    weights: &ResidentWeights,
    limits: &Limits,
    target: &Target,
    by_head: bool,
) -> Option<MoeSizes> {
    let mut all: Option<MoeSizes> = None;
    for (index, node) in plan.nodes.iter().enumerate() {
        let Node::Moe(MoeNode { routing, experts, prologue, epilogue }) = *node else { continue };
        if (routing == Routing::ByHead) != by_head {
            continue;
        }
        let sizes = all.get_or_insert_default();
        sizes.padded_rows = MoeTiling::new(limits.tokens, experts, target).padded_rows.max(sizes.padded_rows);
        sizes.tokens = limits.tokens;
        sizes.experts = experts.count.max(sizes.experts);
        sizes.top_k = experts.chosen.max(sizes.top_k);
        let matrix = &weights.matrices[&index];
        if !matches!(prologue, Prologue::Fused(_)) {
            let rows = limits.tokens * plan.program.width(prologue.value()) / matrix.columns;
            sizes.unsorted_rows = rows.max(sizes.unsorted_rows);
        }
        sizes.activations.include(matrix, matches!(prologue, Prologue::Fused(_)), target);
        let width =
            if let Epilogue::Glu { .. } = epilogue { &mut sizes.glu_width } else { &mut sizes.output_width };
        *width = matrix.result_width().max(*width);
    }
    all
}

fn scan_bytes(plan: &FusionPlan, limits: &Limits, target: &Target) -> usize {
    // Only spans of several tokens are cut into chunks.
    let spans = limits.sequences.min(limits.tokens / 2);
    scans(plan).map(|fused| fused.scan.shape.workspace_bytes(limits.tokens, spans, target)).max().unwrap_or(0)
}

fn allocate_records(
    plan: &FusionPlan,
    limits: &Limits,
    allocator: &mut dyn Allocator,
) -> Result<Vec<Address>> {
    let mut records = vec![0; plan.program.states().len()];
    for FusedScan { scan, .. } in scans(plan).filter(|_| limits.drafts > 0) {
        let floats = limits.slots * scan.shape.record_floats(limits.drafts);
        records[scan.state.0] = allocator.scratch::<f32>(Purpose::RecurrentState, floats)?;
    }
    Ok(records)
}

/// The bytes that each recurrent op keeps for one sequence.
fn slot_bytes(FusionPlan { program, .. }: &FusionPlan, max_drafts: usize) -> Vec<usize> {
    let mut bytes: Vec<_> = program.states().iter().map(|floats| floats * size_of::<f32>()).collect();
    for (value, op) in program.ops() {
        if let Op::Conv { weight, state, .. } = op {
            bytes[state.0] =
                Convolution::state_bytes(program.weight(weight).columns(), max_drafts, program.width(value));
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use gruffle_core::TensorType::F32;
    use gruffle_core::split::Partition;
    use gruffle_core::{
        Attention, CacheTypes, PAGE_TOKENS, ProgramBuilder, Scan, ScanInputs, ScanWeights, Tensor,
    };

    use super::*;
    use crate::memory::DryRun;
    use crate::target::H100;

    fn bytes(plan: &FusionPlan, context: usize, slots: usize) -> usize {
        let pages = context / PAGE_TOKENS;
        let limits = Limits {
            tokens: 64,
            sequences: 2,
            outputs: 2,
            context,
            pages,
            window_pages: 0,
            slots,
            adjustments: 0,
            drafts: 0,
        };
        let mut dry_run = DryRun::default();
        Layout::new(plan, &limits, &H100, &mut dry_run).unwrap();
        dry_run.usage.total()
    }

    #[test]
    fn a_q8_0_cache_takes_17_bytes_for_every_32_of_f16_and_nothing_else_grows() {
        let mut b = ProgramBuilder::default();
        let x = b.embed(&Tensor::new("x", &[128, 1], F32, vec![0; 512]));
        let y = b.attention(x, x, x, Attention::new(2, 2, 64));
        let logits = b.select_outputs(y);
        let program = b.finish(logits);
        let [f16, q8_0] = [CacheTypes::F16, CacheTypes::Q8_0].map(|types| {
            let plan =
                FusionPlan::new(&Partition::whole(&program.clone().with_cache_types(types).unwrap()), true);
            bytes(&plan, 10 * PAGE_TOKENS, 0)
        });
        assert_eq!(f16 - q8_0, 10 * (32 - 17) * 1024);
    }

    #[test]
    fn the_memory_of_a_program_without_attention_does_not_depend_on_the_context() {
        let zeros = |columns, rows| {
            Tensor::new(format!("{columns} x {rows}"), &[columns, rows], F32, vec![0; 4 * columns * rows])
        };
        let row = zeros(8, 1);
        let mut b = ProgramBuilder::default();
        let x = b.embed(&row);
        let x = b.conv(x, &zeros(4, 8), &row);
        let shape = Scan { heads: 8, head_size: 1, state_size: 8, groups: 1 };
        let y = b.scan(
            ScanInputs { x, dt: x, b: x, c: x },
            ScanWeights { a: &row, dt_bias: &row, d: &row },
            shape,
        );
        let logits = b.select_outputs(y);
        let plan = FusionPlan::new(&Partition::whole(&b.finish(logits)), true);
        let bytes = |context, slots| bytes(&plan, context, slots);
        assert_eq!(bytes(1 << 20, 2), bytes(64, 2));
        assert_eq!(bytes(64, 3) - bytes(64, 2), (4 * 8 + 8 * 8) * size_of::<f32>());
    }
}
