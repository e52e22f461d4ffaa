//! The kernels of `kernels/moe/`, which stand around the grouped GEMM of a mixture of experts.

use std::fmt;

use gruffle_core::{ExpertGroups, Experts, Scoring};

use super::elementwise::OutputRows;
use super::matmul::{ActivationType, Activations};
use super::prologue::{Prologue, PrologueType};
use super::spec::Spec;
use crate::driver::Address;
use crate::target::Target;
use crate::target::constants::CREW;
use crate::target::twin::{AnyTwin, records, twins};

/// The bytes that describe one token tile of the grouped GEMM.
pub const EXPERT_TILE_BYTES: usize = 16;

records! {
    struct MoeTileScheduler { tiles: Address, tile_count: Address, sources: Address, row_tiles: i32, k_blocks: i32 }
    /// A grouped GEMM's results, with a row for each assignment.
    struct SortedOutputs { pairs: Address, sorted_rows: Address, row_pairs: i64 }
    struct PlainOutputs { rows: Address, width: i64 }
    struct TopKRouter { logits: Address, biases: Address, scales: Address }
    struct StoredRouter { routes: Address }
    struct HeadRouter { unused: Address }
    struct Addends { residual: Address, shared: Address, gate_logits: Address, gate_scale: Address }
    /// The table of a cache of experts, which is null without one.
    struct ExpertSlots { table: Address }
    /// Where the GPU and the CPU exchange a cache's misses.
    struct Mailbox { request: Address, misses: Address, inputs: Address, sums: Address, has_missed: Address }
    struct PostedMiss { expert_plus_one: u32, weight: f32 }
}

twins! {
    struct Route { router: AnyTwin, routes: Address, tokens: i64 }
    struct SortByExpert {
        route: Route, slots: ExpertSlots, places: Address, expert_rows: Address, tiles: Address, tile_count: Address,
        counters: Address, tile_tokens: i32, padding: i32,
    }
    struct GatherByExpert { from: Activations, to: Activations, sorted: MoeTileScheduler, tile_eights: i64 }
    struct Unsort { rows: OutputRows, outputs: SortedOutputs, expert_width: i32, top_k: i32 }
    struct ScaleByExpert {
        rows: OutputRows, x: Address, routes: Address, factors: Address, expert_width: i32, top_k: i32,
    }
    struct Combine { out: ToCombined, outputs: AnyTwin, routes: Address, slots: ExpertSlots }
    struct ToCombined { rows: Address, width: i64, addends: Addends }
    struct PostMisses {
        router: AnyTwin, prologue: Prologue, slots: ExpertSlots, mailbox: Mailbox, locations: Address, uses: Address,
        all_misses: Address, counters: Address, request: u64,
    }
    struct AddMisses { mailbox: Mailbox, rows: Address, tokens: i32, width: i32 }
    struct MoveWords { from: Address, to: Address, count: i32, clears: i32 }
}

/// Where a kernel gets a token's experts from.
#[derive(Clone, Copy, Debug)]
pub enum Router {
    TopK { scoring: Scoring, experts: Experts, groups: ExpertGroups, arguments: TopKRouter },
    Stored { top_k: usize, routes: Address },
    ByHead { heads: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RouterType {
    TopK { scoring: Scoring, experts: usize, top_k: usize, groups: ExpertGroups },
    Stored { top_k: usize },
    ByHead { heads: usize },
}

impl Router {
    pub fn kind(self) -> RouterType {
        match self {
            Self::TopK { scoring, experts, groups, .. } => {
                RouterType::TopK { scoring, experts: experts.count, top_k: experts.chosen, groups }
            }
            Self::Stored { top_k, .. } => RouterType::Stored { top_k },
            Self::ByHead { heads } => RouterType::ByHead { heads },
        }
    }

    pub fn arguments(self) -> AnyTwin {
        match self {
            Self::TopK { arguments, .. } => Box::new(arguments),
            Self::Stored { routes, .. } => Box::new(StoredRouter { routes }),
            Self::ByHead { .. } => Box::new(HeadRouter::default()),
        }
    }
}

/// Writes the type in C++.
impl fmt::Display for RouterType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TopK { scoring, experts, top_k, groups } => {
                write!(
                    f,
                    "TopKRouter<Scoring::{scoring:?}, {experts}, {top_k}, {}, {}>",
                    groups.count, groups.chosen
                )
            }
            Self::Stored { top_k } => write!(f, "StoredRouter<{top_k}>"),
            Self::ByHead { heads } => write!(f, "HeadRouter<{heads}>"),
        }
    }
}

/// The threads in a block of [`MoeKernel::Route`] or [`MoeKernel::SortByExpert`].
pub const ROUTE_THREADS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MoeKernel {
    Route(RouterType),
    SortByExpert { experts: usize, router: RouterType },
    GatherByExpert(ActivationType),
    Unsort,
    ScaleByExpert,
    Combine { top_k: usize, is_sorted: bool },
    PostMisses(RouterType, PrologueType),
    AddMisses,
    MoveWords,
}

impl MoeKernel {
    pub fn spec(self, target: &Target) -> Spec {
        match self {
            Self::Route(router) => Spec::new(format!("Route<{router}>"), &["moe/route"])
                .block(ROUTE_THREADS / CREW)
                .registers(128),
            Self::SortByExpert { experts, router } => {
                Spec::new(format!("SortByExpert<{experts}, {router}>"), &["moe/sort"])
                    .block(ROUTE_THREADS / CREW)
                    .registers(128)
                    .expect("sizeof(ExpertTile)", EXPERT_TILE_BYTES)
            }
            Self::GatherByExpert(kind) => {
                let layout = if kind == ActivationType::F16 { "16, 0" } else { "8, 12" };
                Spec::new(format!("GatherByExpert<{layout}>"), &["moe/gather"])
                    .block(4)
                    .registers(96)
                    .expect("Kernel::EIGHT_BYTES", 8 * kind.token_bytes())
            }
            Self::Unsort | Self::ScaleByExpert => Spec::new(format!("{self:?}"), &["moe/combine"]),
            Self::Combine { top_k, is_sorted } => {
                let outputs = if is_sorted { "SortedOutputs" } else { "PlainOutputs" };
                Spec::new(format!("Combine<{top_k}, {outputs}>"), &["moe/combine"])
                    .registers(if is_sorted && target.has.wgmma { 64 } else { 128 })
            }
            Self::PostMisses(router, prologue) => {
                Spec::new(format!("PostMisses<{router}, {prologue}>"), &["moe/cache"])
                    .registers(128)
                    .expect_record::<PostedMiss>("PostedMiss")
            }
            Self::AddMisses | Self::MoveWords => Spec::new(format!("{self:?}"), &["moe/cache"]),
        }
    }
}
