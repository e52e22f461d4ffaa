//! The scratch memory that mixtures of experts share, and the launches of their routing, sort and grouped GEMM.

use gruffle_core::{Experts, Result};

use super::matmul::{
    ActivationWidths, FusedActivations, GemmActivations, GemmInput, GroupedGemm, MatmulOutput,
    MatmulWorkspace, UnsortedInput,
};
use crate::driver::{Address, Allocator, Purpose};
use crate::heuristics::matmul::{GEMV_MAX_TOKENS, Tile};
use crate::heuristics::moe::{MOE_MIN_TILE_TOKENS, MOE_TILE_ROWS, MoeTiling};
use crate::kernel::Launch;
use crate::kernel::moe::{
    EXPERT_TILE_BYTES, ExpertOutputs, MoeKernel, MoeTileScheduler, ROUTE_THREADS, Route, Router,
    SortByExpert, SortedAssignments,
};
use crate::kernel::prologue::RowScatter;
use crate::target::Target;
use crate::weights::ResidentMatrix;

/// Chooses each token's experts, and stores them with their weights.
pub fn route(router: Router, routes: Address, tokens: usize, target: &Target) -> Launch {
    let arguments = Route { router: router.arguments(), routes, tokens: tokens as i64 };
    Launch::new(MoeKernel::Route(router.kind()), tokens.div_ceil(ROUTE_THREADS / target.lanes), arguments)
}

/// One layer's routing in one step.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// A row for each token, with its experts and then their weights.
    pub routes: Address,
    pub experts: Experts,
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
    sorted: SortedAssignments,
    /// The input row of each sorted row.
    sources: Address,
    staging: GemmActivations,
    matmul: MatmulWorkspace,
    pub glu_out: FusedActivations,
    /// The sorted rows that the last grouped GEMM writes.
    pub outputs: Address,
}

impl MoeWorkspace {
    pub fn allocate(sizes: MoeSizes, target: &Target, allocator: &mut dyn Allocator) -> Result<Self> {
        const LISTS: Purpose = Purpose::Workspace("the experts' tokens");
        let MoeSizes { padded_rows, top_k, .. } = sizes;
        let sorted = SortedAssignments {
            sorted_rows: allocator.scratch::<i32>(LISTS, padded_rows)?,
            tiles: allocator.scratch::<[u8; EXPERT_TILE_BYTES]>(LISTS, padded_rows / MOE_MIN_TILE_TOKENS)?,
            tile_count: allocator.scratch::<i32>(LISTS, 1)?,
        };
        // A tile may start at any expert's rows, and reads the scales of all its tokens.
        let rows = padded_rows + Tile::MAX_TOKENS;
        Ok(Self {
            sorted,
            sources: allocator.scratch::<i32>(LISTS, padded_rows)?,
            staging: GemmActivations::allocate(sizes.unsorted_rows, sizes.activations, allocator)?,
            matmul: MatmulWorkspace::allocate(target, rows, sizes.activations, allocator)?,
            glu_out: FusedActivations::for_glu(
                target,
                rows,
                GEMV_MAX_TOKENS * top_k,
                sizes.glu_width,
                allocator,
            )?,
            outputs: allocator.scratch::<f32>(Purpose::ACTIVATIONS, padded_rows * sizes.output_width)?,
        })
    }

    /// Sorts the assignments by expert.
    pub fn sort(&self, Routing { routes, experts, tiling }: Routing) -> Launch {
        let arguments = SortByExpert {
            sorted: self.sorted,
            routes,
            assignments: tiling.assignments as i32,
            top_k: experts.chosen as i32,
            experts: experts.count as i32,
            tile_tokens: tiling.tile.tokens as i32,
            padding: tiling.padding as i64,
        };
        let kernel = MoeKernel::SortByExpert { threads: tiling.sort_threads(experts.count) };
        Launch::new(kernel, 1, arguments)
    }

    /// The rows of this width that the last grouped GEMM wrote.
    pub fn sorted_outputs(&self, Routing { routes, experts, .. }: Routing, width: usize) -> ExpertOutputs {
        ExpertOutputs {
            outputs: self.outputs,
            sorted_rows: self.sorted.sorted_rows,
            routes,
            width: width as i32,
            top_k: experts.chosen as i32,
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
        let sorted = self.sorted;
        let unsorted = |copies: usize| {
            let scatter =
                RowScatter { tokens: sorted.sorted_rows, sources: self.sources, copies: copies as i64 };
            Some(UnsortedInput { scatter, staging: self.staging })
        };
        let unsorted = match input_rows {
            InputRows::PerToken => unsorted(experts.chosen),
            InputRows::PerAssignment => unsorted(1),
            InputRows::Sorted => None,
        };
        let scheduler = MoeTileScheduler {
            tiles: sorted.tiles,
            tile_count: sorted.tile_count,
            row_tiles: (matrix.rows / experts.count / MOE_TILE_ROWS) as i32,
            k_blocks: matrix.args.k_blocks,
        };
        self.matmul.grouped_gemm(matrix, input, output, GroupedGemm { tiling, unsorted, scheduler })
    }
}
