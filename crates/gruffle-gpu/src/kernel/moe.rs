//! The kernels of `kernels/moe/`, which stand around the grouped GEMM of a mixture of experts.

use gruffle_core::Scoring;

use super::elementwise::OutputRows;
use super::spec::Spec;
use crate::driver::Address;
use crate::target::Target;
use crate::target::constants::CREW;
use crate::target::twin::{records, twins};

/// The bytes that describe one token tile of the grouped GEMM.
pub const EXPERT_TILE_BYTES: usize = 16;

records! {
    /// A step's assignments, sorted by expert and cut into tiles.
    struct SortedAssignments {
        sorted_rows: Address, assignments: Address, tokens: Address, tiles: Address, tile_count: Address,
    }
    /// The experts' results, with a row for each assignment.
    struct ExpertOutputs {
        outputs: Address, sorted_rows: Address, biases: Address, routes: Address, width: i32, top_k: i32,
    }
}

twins! {
    struct MoeTileScheduler {
        tiles: Address, tile_count: Address, single_route: Address, top_k: i64, row_tiles: i32, k_blocks: i32,
    }
    struct Route { out: Address, logits: Address, biases: Address, scales: Address, experts: i32, top_k: i32 }
    struct SortByExpert {
        sorted: SortedAssignments, routes: Address, assignments: i32, top_k: i32, experts: i32, tile_tokens: i32,
        padding: i32, padded_rows: i32,
    }
    struct Unsort { rows: OutputRows, outputs: ExpertOutputs }
    struct ScaleByExpert {
        rows: OutputRows, x: Address, routes: Address, factors: Address, expert_width: i32, top_k: i32,
    }
    struct Combine { rows: OutputRows, outputs: ExpertOutputs, residual: Address }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MoeKernel {
    Route { scoring: Scoring, threads: usize },
    SortByExpert { threads: usize },
    Unsort,
    ScaleByExpert,
    Combine { top_k: usize },
}

impl MoeKernel {
    pub fn spec(self, target: &Target) -> Spec {
        match self {
            Self::Route { scoring, threads } => {
                Spec::new(format!("Route<Scoring::{scoring:?}>"), &["moe/route"]).block(threads / CREW)
            }
            Self::SortByExpert { threads } => Spec::new("SortByExpert", &["moe/sort"])
                .block(threads / CREW)
                .expect("sizeof(ExpertTile)", EXPERT_TILE_BYTES),
            Self::Unsort | Self::ScaleByExpert => Spec::new(format!("{self:?}"), &["moe/combine"]),
            // With PDL the block must fit beside the next kernel's.
            Self::Combine { top_k } => Spec::new(format!("Combine<{top_k}>"), &["moe/combine"])
                .registers(if target.has.pdl { 128 } else { 168 }),
        }
    }
}
