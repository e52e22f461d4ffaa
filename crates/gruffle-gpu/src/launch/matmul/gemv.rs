//! The launch of a batched GEMV, alone or beside another.

use gruffle_core::Experts;

use super::input::{RowInput, RowSource};
use super::output::MatmulOutput;
use crate::heuristics::matmul::{GemvBlock, GemvConfig, GemvLoad};
use crate::kernel::Launch;
use crate::kernel::gemv::{
    CombineSelector, DenseSelector, ExpertSelector, GemvGrid, GemvKernel, GemvType, HeadSelector, Int8Gemv,
    PackedSelector, SelectorType, SideBySide, WgmmaGemv,
};
use crate::kernel::moe::{ExpertSlots, Router};
use crate::target::Target;
use crate::target::constants::{GEMV_PACKED_TOKENS, STRIP};
use crate::target::twin::AnyTwin;
use crate::weights::ResidentMatrix;

/// Which weights a token meets: see `kernels/moe/gemv.cuh`.
#[derive(Clone, Copy)]
pub enum Selector {
    Dense,
    /// Each of so many heads has a matrix of its own.
    Head(usize),
    /// Each of the token's experts makes a row of its own. With `shares_x`, they all have the same input.
    Expert {
        router: Router,
        experts: Experts,
        slots: ExpertSlots,
        shares_x: bool,
    },
    /// The token's experts are combined into one row. `is_settled` says that an `Expert` GEMV has waited for the router.
    Combine {
        router: Router,
        experts: Experts,
        slots: ExpertSlots,
        is_settled: bool,
    },
}

/// A GEMV that has yet to be given its blocks.
pub struct Gemv<'a> {
    pub matrix: &'a ResidentMatrix,
    pub selector: Selector,
    pub input: RowInput,
    pub output: MatmulOutput,
    pub tokens: usize,
}

/// A GEMV with its blocks.
struct Placed {
    kind: GemvType,
    blocks: usize,
    arguments: AnyTwin,
}

impl Gemv<'_> {
    pub fn launch(self, target: &Target) -> Launch {
        let (config, load) = self.configure(target);
        let Placed { kind, blocks, arguments } = self.place(config, load, load.blocks(target));
        Launch::new(GemvKernel { first: kind, second: None }, blocks, arguments)
    }

    /// One launch for two GEMVs that do not depend on each other.
    pub fn launch_beside(self, other: Self, target: &Target) -> Launch {
        let (config, load) = self.configure(target);
        let (other_config, other_load) = other.configure(target);
        let [blocks, other_blocks] = load.blocks_beside(other_load, target);
        let first = self.place(config, load, blocks);
        let second = other.place(other_config, other_load, other_blocks);
        Launch::new(
            GemvKernel { first: first.kind, second: Some(Box::new(second.kind)) },
            first.blocks + second.blocks,
            SideBySide {
                first: first.arguments,
                second: second.arguments,
                first_blocks: first.blocks as i64,
            },
        )
    }

    /// The experts that lie one below another in a problem.
    fn stacked(&self) -> usize {
        match self.selector {
            Selector::Expert { experts, shares_x: true, .. } => experts.chosen,
            _ => 1,
        }
    }

    fn packed(&self, target: &Target) -> Option<GemvConfig> {
        let input_rows = match self.input.source {
            _ if self.tokens == 1 || !matches!(self.selector, Selector::Dense) => return None,
            RowSource::Plain(_) | RowSource::Half(..) => 1,
            RowSource::Gated(..) => 2,
            RowSource::Residual(_) => return None,
        };
        self.matrix.packed_gemv(input_rows, target)
    }

    fn configure(&self, target: &Target) -> (GemvConfig, GemvLoad) {
        let packed = self.packed(target);
        let (problems, segments) = match self.selector {
            Selector::Dense if packed.is_some() => (self.tokens.div_ceil(GEMV_PACKED_TOKENS), 1),
            Selector::Dense => (self.tokens, 1),
            Selector::Head(heads) => (self.tokens * heads, 1),
            Selector::Expert { experts, .. } => (self.tokens * experts.chosen / self.stacked(), 1),
            Selector::Combine { experts, .. } => (self.tokens, experts.chosen),
        };
        let config = packed
            .or_else(|| GemvConfig::choose(self.matrix.gemv_shape(segments), target))
            .expect("a matrix that fits no GEMV goes to a GEMM");
        let strips = self.stacked() * self.matrix.used_rows.div_ceil(STRIP);
        (config, GemvLoad { problems, strips, strip_cost: config.strip_cost })
    }

    fn place(self, config: GemvConfig, load: GemvLoad, blocks: usize) -> Placed {
        let grid = GemvGrid {
            blocks: load.working_blocks(blocks, config.block) as i64,
            problems: load.problems as i32,
            strips: load.strips as i32,
        };
        let strips_of = |matrices: usize| (self.matrix.rows / matrices / STRIP) as i32;
        let (selector_type, selector): (_, AnyTwin) = match self.selector {
            Selector::Dense if matches!(config.block, GemvBlock::Wgmma { tokens: 2.., .. }) => {
                (SelectorType::Packed, Box::new(PackedSelector { grid, tokens: self.tokens as i64 }))
            }
            Selector::Dense => (SelectorType::Dense, Box::new(DenseSelector { grid })),
            Selector::Head(heads) => (
                SelectorType::Head,
                Box::new(HeadSelector { grid, heads: heads as i32, expert_strips: strips_of(heads) }),
            ),
            Selector::Expert { router, experts, slots, .. } => (
                SelectorType::Expert(router.kind()),
                Box::new(ExpertSelector {
                    grid,
                    router: router.arguments(),
                    slots,
                    expert_strips: strips_of(experts.count).into(),
                    used_strips: (load.strips / self.stacked()) as i32,
                    stacked: self.stacked() as i32,
                }),
            ),
            Selector::Combine { router, experts, slots, is_settled } => (
                SelectorType::Combine(router.kind()),
                Box::new(CombineSelector {
                    grid,
                    router: router.arguments(),
                    slots,
                    expert_strips: strips_of(experts.count),
                    is_settled: is_settled.into(),
                }),
            ),
        };
        let kind = GemvType {
            block: config.block,
            selector: selector_type,
            prologue: self.input.kind(),
            epilogue: self.output.epilogue,
            formats: self.matrix.formats.clone(),
        };
        let matrix = self.matrix.args;
        let prologue = self.input.arguments(self.matrix.columns);
        let epilogue = self.output.arguments;
        let arguments: AnyTwin = match config.block {
            GemvBlock::Wgmma { .. } => {
                Box::new(WgmmaGemv { matrix, selector, prologue, epilogue, stages: config.stages as i64 })
            }
            GemvBlock::Int8 { .. } => {
                Box::new(Int8Gemv { matrix, selector, prologue, epilogue, split_k: config.split_k as i64 })
            }
        };
        Placed { kind, blocks, arguments }
    }
}
