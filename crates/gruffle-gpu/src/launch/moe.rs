//! The scratch memory that mixtures of experts share, and the launches of their routing, sort and grouped GEMM.

use gruffle_core::{Experts, Result};

use super::matmul::{
    ActivationWidths, FusedActivations, GemmActivations, GemmInput, GroupedGemm, MatmulOutput,
    MatmulWorkspace, UnsortedInput,
};
use crate::driver::{Address, Allocator, Fill, Purpose};
use crate::heuristics::matmul::{GEMV_MAX_TOKENS, Tile};
use crate::heuristics::moe::{MOE_MIN_TILE_TOKENS, MOE_TILE_ROWS, MoeTiling};
use crate::kernel::Launch;
use crate::kernel::moe::{
    EXPERT_TILE_BYTES, ExpertSlots, MoeKernel, MoeTileScheduler, ROUTE_THREADS, Route, Router, SortByExpert,
    SortedOutputs,
};
use crate::kernel::prologue::RowScatter;
use crate::target::Target;
use crate::target::constants::COUNTER_STRIDE;
use crate::weights::ResidentMatrix;

/// Chooses each token's experts, and stores them with their weights.
pub fn route(router: Router, routes: Address, tokens: usize, target: &Target) -> Launch {
    let arguments = Route { router: router.arguments(), routes, tokens: tokens as i64 };
    Launch::new(MoeKernel::Route(router.kind()), route_blocks(tokens, target), arguments)
}

fn route_blocks(tokens: usize, target: &Target) -> usize {
    tokens.div_ceil(ROUTE_THREADS / target.lanes)
}

/// The pairs of numbers in a sorted row of an expert's output.
fn row_pairs(width: usize) -> usize {
    width.next_multiple_of(MOE_TILE_ROWS) / 2
}

/// One layer's routing in one step.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// A row for each token, with its experts and then their weights.
    pub routes: Address,
    pub experts: Experts,
    pub slots: ExpertSlots,
    pub tiling: MoeTiling,
}

/// The rows that the input of a grouped GEMM has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputRows {
    PerToken,
    PerAssignment,
    /// An earlier grouped GEMM wrote them, so they are already sorted by expert.
    Sorted,
}

/// The most that any mixture of a plan needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct MoeSizes {
    pub tokens: usize,
    pub experts: usize,
    pub padded_rows: usize,
    /// The rows of the input before it is sorted.
    pub unsorted_rows: usize,
    pub top_k: usize,
    pub activations: ActivationWidths,
    /// The width of one expert's GLU.
    pub glu_width: usize,
    /// The width of one expert's output.
    pub output_width: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct MoeWorkspace {
    counters: Address,
    tiles: Address,
    tile_count: Address,
    /// The sort's lists, for an input with a row for each assignment.
    scatter: RowScatter,
    staging: GemmActivations,
    matmul: MatmulWorkspace,
    pub glu_out: FusedActivations,
    /// The sorted rows that the last grouped GEMM writes.
    outputs: Address,
}

impl MoeWorkspace {
    pub fn allocate(sizes: MoeSizes, target: &Target, allocator: &mut dyn Allocator) -> Result<Self> {
        const LISTS: Purpose = Purpose::Workspace("the experts' tokens");
        let MoeSizes { padded_rows, top_k, .. } = sizes;
        let assignments = sizes.tokens * top_k;
        let counters = (sizes.experts + 1) * COUNTER_STRIDE;
        // A tile may start at any expert's rows, and reads the scales of all its tokens.
        let rows = padded_rows + Tile::MAX_TOKENS;
        Ok(Self {
            counters: allocator.allocate(LISTS, counters * size_of::<u32>(), Fill::Zeros)?,
            tiles: allocator.scratch::<[u8; EXPERT_TILE_BYTES]>(LISTS, padded_rows / MOE_MIN_TILE_TOKENS)?,
            tile_count: allocator.scratch::<i32>(LISTS, 1)?,
            scatter: RowScatter {
                places: allocator.scratch::<[i32; 2]>(LISTS, assignments)?,
                expert_rows: allocator.scratch::<i32>(LISTS, sizes.experts)?,
                sorted_rows: allocator.scratch::<i32>(LISTS, assignments)?,
                sources: allocator.scratch::<i32>(LISTS, padded_rows)?,
                copies: 1,
            },
            staging: GemmActivations::allocate(sizes.unsorted_rows, sizes.activations, allocator)?,
            matmul: MatmulWorkspace::for_grouped_gemms(
                target,
                rows,
                sizes.activations.once_sorted(target),
                allocator,
            )?,
            glu_out: FusedActivations::for_glu(
                target,
                rows,
                GEMV_MAX_TOKENS * top_k,
                sizes.glu_width,
                allocator,
            )?,
            outputs: allocator
                .scratch::<u32>(Purpose::ACTIVATIONS, padded_rows * row_pairs(sizes.output_width))?,
        })
    }

    /// Sorts the assignments by expert. It also stores the routes, unless the router only reads those.
    pub fn sort(
        &self,
        router: Router,
        Routing { routes, experts, slots, tiling }: Routing,
        target: &Target,
    ) -> Launch {
        let tokens = tiling.assignments / experts.chosen;
        let routes = if let Router::Stored { .. } = router { 0 } else { routes };
        let arguments = SortByExpert {
            route: Route { router: router.arguments(), routes, tokens: tokens as i64 },
            slots,
            places: self.scatter.places,
            expert_rows: self.scatter.expert_rows,
            tiles: self.tiles,
            tile_count: self.tile_count,
            counters: self.counters,
            tile_tokens: tiling.tile.tokens as i32,
            padding: tiling.padding as i32,
        };
        Launch::new(
            MoeKernel::SortByExpert { experts: experts.count, router: router.kind() },
            route_blocks(tokens, target),
            arguments,
        )
    }

    /// The rows of this width that a mixture's last grouped GEMM writes.
    pub fn sorted_outputs(&self, width: usize) -> SortedOutputs {
        SortedOutputs {
            pairs: self.outputs,
            sorted_rows: self.scatter.sorted_rows,
            row_pairs: row_pairs(width) as i64,
        }
    }

    /// Multiplies each assignment's input by its expert's part of the matrix. The output has sorted rows.
    pub fn grouped_gemm(
        &self,
        Routing { experts, tiling, .. }: Routing,
        matrix: &ResidentMatrix,
        input: GemmInput,
        input_rows: InputRows,
        output: MatmulOutput,
    ) -> Vec<Launch> {
        let unsorted = |copies| {
            Some(UnsortedInput {
                scatter: RowScatter { copies: copies as i64, ..self.scatter },
                staging: self.staging,
            })
        };
        let unsorted = match input_rows {
            InputRows::PerToken => unsorted(experts.chosen),
            InputRows::PerAssignment => unsorted(1),
            InputRows::Sorted => None,
        };
        let scheduler = MoeTileScheduler {
            tiles: self.tiles,
            tile_count: self.tile_count,
            sources: self.scatter.sources,
            row_tiles: (matrix.rows / experts.count / MOE_TILE_ROWS) as i32,
            k_blocks: matrix.args.k_blocks,
        };
        self.matmul.grouped_gemm(matrix, input, output, GroupedGemm { tiling, unsorted, scheduler })
    }
}
