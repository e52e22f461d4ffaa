//! The scratch memory that mixtures of experts share, and the launches of their routing, sort and grouped GEMM.

use gruffle_core::{Experts, Result, Scoring};

use super::matmul::{
    ActivationWidths, FusedActivations, GroupedGemm, MatmulInput, MatmulOutput, MatmulWorkspace,
};
use crate::driver::{Address, Allocator, Purpose};
use crate::heuristics::matmul::Tile;
use crate::heuristics::moe::{MOE_TILE_ROWS, MoeTiling};
use crate::kernel::Launch;
use crate::kernel::matmul::RowGather;
use crate::kernel::moe::{
    EXPERT_TILE_BYTES, MoeKernel, MoeTileScheduler, Route, SortByExpert, SortedAssignments,
};
use crate::target::Target;
use crate::target::constants::MOE_MIN_TILE_TOKENS;
use crate::weights::ResidentMatrix;

/// Chooses each token's experts.
pub fn route(scoring: Scoring, arguments: Route, tokens: usize, target: &Target) -> Launch {
    let threads = (arguments.experts as usize).next_multiple_of(target.lanes);
    Launch::new(MoeKernel::Route { scoring, threads }, tokens, arguments)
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
    /// The sort of any step of one token, which is constant: each assignment starts a tile of its own.
    single_token: SortedAssignments,
    matmul: MatmulWorkspace,
    pub glu_out: FusedActivations,
    /// The sorted rows that the last grouped GEMM writes.
    pub outputs: Address,
}

impl MoeWorkspace {
    pub fn allocate(sizes: MoeSizes, target: &Target, allocator: &mut dyn Allocator) -> Result<Self> {
        const LISTS: Purpose = Purpose::Workspace("the experts' tokens");
        const TILE: usize = MOE_MIN_TILE_TOKENS;
        let MoeSizes { padded_rows, top_k, .. } = sizes;
        let sorted = SortedAssignments {
            sorted_rows: allocator.scratch::<i32>(LISTS, padded_rows)?,
            assignments: allocator.scratch::<i32>(LISTS, padded_rows)?,
            tokens: allocator.scratch::<i32>(LISTS, padded_rows)?,
            tiles: allocator.scratch::<[u8; EXPERT_TILE_BYTES]>(LISTS, padded_rows / TILE)?,
            tile_count: allocator.scratch::<i32>(LISTS, 1)?,
        };
        let mut table = |count: usize, entry: fn(usize) -> usize| {
            allocator.copy_of(LISTS, &Vec::from_iter((0..count).map(|index| entry(index) as i32)))
        };
        let single_token = SortedAssignments {
            sorted_rows: table(top_k, |assignment| assignment * TILE)?,
            assignments: table(top_k * TILE, |row| row / TILE)?,
            tokens: table(top_k * TILE, |_| 0)?,
            ..SortedAssignments::default()
        };
        // A tile may start at any expert's rows, and reads the scales of all its tokens.
        let rows = padded_rows + Tile::MAX_TOKENS;
        Ok(Self {
            sorted,
            single_token,
            matmul: MatmulWorkspace::allocate(target, rows, sizes.activations, allocator)?,
            glu_out: FusedActivations::for_glu(target, rows, sizes.glu_width, allocator)?,
            outputs: allocator.scratch::<f32>(Purpose::ACTIVATIONS, padded_rows * sizes.output_width)?,
        })
    }

    pub fn sorted(&self, tiling: MoeTiling) -> SortedAssignments {
        if tiling.needs_sort { self.sorted } else { self.single_token }
    }

    /// Sorts the assignments by expert, if the step needs that.
    pub fn sort(&self, Routing { routes, experts, tiling }: Routing) -> Option<Launch> {
        let arguments = SortByExpert {
            sorted: self.sorted,
            routes,
            assignments: tiling.assignments as i32,
            top_k: experts.chosen as i32,
            experts: experts.count as i32,
            tile_tokens: tiling.tile.tokens as i32,
            padding: tiling.padding as i32,
            padded_rows: tiling.padded_rows as i32,
        };
        let kernel = MoeKernel::SortByExpert { threads: tiling.sort_threads(experts.count) };
        tiling.needs_sort.then(|| Launch::new(kernel, 1, arguments))
    }

    /// Multiplies each assignment's input by its expert's part of the matrix. The output has sorted rows.
    pub fn grouped_gemm(
        &self,
        Routing { routes, experts, tiling }: Routing,
        matrix: &ResidentMatrix,
        input: MatmulInput,
        input_rows: InputRows,
        output: MatmulOutput,
    ) -> Vec<Launch> {
        let sorted = self.sorted(tiling);
        let rows = match input_rows {
            InputRows::PerToken => sorted.tokens,
            InputRows::PerAssignment => sorted.assignments,
            InputRows::Sorted => 0,
        };
        let scheduler = MoeTileScheduler {
            tiles: sorted.tiles,
            tile_count: sorted.tile_count,
            single_route: if tiling.needs_sort { 0 } else { routes },
            top_k: experts.chosen as i64,
            row_tiles: (matrix.rows / experts.count / MOE_TILE_ROWS) as i32,
            k_blocks: matrix.args.k_blocks,
        };
        self.matmul.grouped_gemm(
            matrix,
            input,
            output,
            GroupedGemm { tiling, gather: RowGather { rows }, scheduler },
        )
    }
}
