//! The kernels of `kernels/matmul/`: the GEMMs for wgmma and for int8, those that make their activations, and
//! the epilogues that they share with the GEMVs.

use std::fmt;

use gruffle_core::{Activation, TensorType};

use super::prologue::{HalfType, Prologue, PrologueType, RowScatter, SourceType};
use super::spec::Spec;
use super::weights::Matrix;
use crate::driver::Address;
use crate::heuristics::matmul::{STAGE_BARRIER_BYTES, Tile, slab_bytes};
use crate::target::Target;
use crate::target::constants::{BLOCK_K, MAX_PARTS, STRIP, SWIZZLE_ALIGNMENT};
use crate::target::twin::{AnyTwin, records, twins};

/// The bytes that eight tokens take in one K block of int8 activations, with their scales and sums.
const INT8_TILE_BYTES: usize = 1408;

/// The type that a GEMM's activations are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ActivationType {
    /// See `kernels/common/f16_activations.cuh`.
    F16,
    /// See `kernels/matmul/int8/activations.cuh`.
    Int8,
}

impl ActivationType {
    /// The bytes that a token takes in one K block.
    pub fn token_bytes(self) -> usize {
        match self {
            Self::F16 => BLOCK_K * size_of::<u16>(),
            Self::Int8 => INT8_TILE_BYTES / 8,
        }
    }
}

/// The column that f16 activations hold at an index. Each K block is permuted to the order of a slab's fragments.
pub fn f16_column_at(index: usize) -> usize {
    index / BLOCK_K * BLOCK_K + index % 8 / 2 * 32 + index % BLOCK_K / 8 * 2 + index % 2
}

records! {
    /// A GEMM's activations: the twin of `F16Activations` and of `Int8Activations`.
    struct Activations { bytes: Address, scales: Address, k_block_bytes: i64 }
    /// Rows of f32 that an epilogue writes: the twin of `ToRows` and of `ToGatedRows`.
    struct ToRows { rows: Address, width: i64 }
}

twins! {
    /// What it takes to scale a GLU's products into the range of f16.
    #[derive(Clone, Copy, Default)]
    struct Headroom { column_absmax: Address, inv_scales: Address, scales: Address, row_norm_product: f32 }
    struct TileScheduler {
        partials: Address, arrivals: Address, row_tiles: i32, token_tiles: i32, raster_group: i32, whole_tiles: i32,
        split_k: i32, k_blocks: i32, tokens: i64,
    }
    struct ToHalfRows { rows: Address, width: i64, biases: Address }
    struct ToCappedRows { rows: ToRows, cap: f32 }
    struct ToParts { parts: [ToRows; MAX_PARTS], starts: [i32; MAX_PARTS] }
    struct ToGlu { f16_out: Activations, f32_out: Address, inv_scales: Address, width: i32, half_block: i32 }

    struct NormToF16 {
        prologue: Prologue, scatter: RowScatter, activations: Activations, headroom: Headroom, rows: i64,
    }
    struct NormToInt8 { prologue: Prologue, scatter: RowScatter, activations: Activations }
    struct WgmmaGemm { matrix: Matrix, activations: Activations, scheduler: AnyTwin, epilogue: AnyTwin }
    struct Int8Gemm {
        matrix: Matrix, f16_activations: Activations, int8_activations: Activations, scheduler: AnyTwin,
        epilogue: AnyTwin,
    }
}

/// The epilogue that a matmul kernel is instantiated with: see `kernels/matmul/epilogues.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EpilogueType {
    /// Writes rows of f32, or adds to them.
    Rows { add: bool, even_width: bool },
    /// Adds any bias, and writes rows of 16 bits.
    HalfRows { kind: HalfType, even_width: bool },
    /// Applies a soft cap, and writes rows of f32.
    CappedRows { even_width: bool },
    /// Writes the rows of each joined matrix apart.
    Parts { even_widths: bool },
    /// Applies a GLU, and writes the next GEMM's f16 activations.
    Glu(Activation),
    /// Applies a GLU, and writes rows of f32.
    GatedRows(Activation),
    /// Applies RoPE, and stores queries, keys and values.
    Attention { padded_head: usize },
    /// Adds a GEMV's combined experts to their addends.
    Combined,
    /// Writes a grouped GEMM's results in 16 bits each.
    SortedOutputs,
}

/// The tile scheduler that a GEMM is instantiated with. The variants are spelled as the types in C++.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(clippy::enum_variant_names, reason = "Each variant is printed as the name of its CUDA struct.")]
pub enum SchedulerType {
    TileScheduler,
    /// It has the arguments of `TileScheduler`.
    InvariantScheduler,
    /// This one makes it a grouped GEMM.
    MoeTileScheduler,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum MatmulKernel {
    NormToF16 {
        block_tokens: usize,
        /// Whether the activations lie by token, as a GEMM that gathers them needs.
        by_token: bool,
        prologue: PrologueType,
    },
    NormToInt8(PrologueType),
    StoreSource(SourceType),
    WgmmaGemm {
        tile: Tile,
        co_resident: bool,
        /// Whether it gathers its own activations: see `kernels/moe/gather_loader.cuh`.
        gathers: bool,
        scheduler: SchedulerType,
        epilogue: EpilogueType,
        formats: Vec<TensorType>,
    },
    Int8Gemm {
        tile: Tile,
        scheduler: SchedulerType,
        epilogue: EpilogueType,
        formats: Vec<TensorType>,
    },
}

impl MatmulKernel {
    pub fn spec(&self, target: &Target) -> Spec {
        // The limits on registers let two kernels that follow each other in decode share an SM, as PDL needs.
        match *self {
            Self::NormToF16 { block_tokens, by_token, prologue } => {
                let spec = Spec::new(
                    format!("NormToF16<{block_tokens}, {by_token}, {prologue}>"),
                    &["matmul/norm_to_f16", "matmul/half_rows"],
                )
                .block(8 * block_tokens)
                .registers(if prologue.source.is_plain() && target.has.wgmma {
                    64
                } else {
                    96
                });
                (0..2 * BLOCK_K).fold(spec, |spec, index| {
                    spec.expect(format_args!("F16Activations::column_at({index})"), f16_column_at(index))
                })
            }
            Self::StoreSource(source) => {
                Spec::new(format!("StoreSource<{source}>"), &["matmul/prologue"]).registers(96)
            }
            Self::NormToInt8(prologue) => Spec::new(
                format!("NormToInt8<{prologue}>"),
                &["matmul/int8/norm_to_int8", "matmul/half_rows"],
            )
            .registers(if prologue.source.is_plain() { 64 } else { 128 })
            .expect("sizeof(Int8Tile)", INT8_TILE_BYTES),
            Self::WgmmaGemm { tile, co_resident, gathers, scheduler, epilogue, ref formats } => {
                let Tile { rows, tokens } = tile;
                // Two producer warps would do, but the widest tile needs the registers of a whole warpgroup.
                let producers = if tokens > 128 { 4 } else { 2 };
                let registers = match (co_resident, rows) {
                    (true, _) if tokens > 16 => 96,
                    (true, _) => 72,
                    (false, 129..) => 96,
                    (false, _) => 168,
                };
                let largest_slab = formats.iter().copied().filter_map(slab_bytes).fold(0, usize::max);
                let loader = if gathers { "GatherLoader" } else { "TileLoader" };
                let name = format!(
                    "WgmmaGemm<{rows}, {tokens}, {epilogue}, {scheduler:?}, {loader}, {}>",
                    list(formats)
                );
                Spec::new(
                    name,
                    &[
                        "matmul/wgmma/gemm",
                        "matmul/invariant_scheduler",
                        "matmul/half_rows",
                        "moe/gather_loader",
                        "moe/outputs",
                    ],
                )
                .formats(formats)
                .block(rows / STRIP + producers)
                .registers(registers)
                .shared_bytes(target.shared_bytes_each(if co_resident { 2 } else { 1 }))
                .expect(
                    "Kernel::STAGE_BYTES",
                    tile.stage_bytes(largest_slab).next_multiple_of(if gathers {
                        SWIZZLE_ALIGNMENT
                    } else {
                        1
                    }),
                )
                .expect("sizeof(Ring<2>::Barriers)", STAGE_BARRIER_BYTES)
            }
            Self::Int8Gemm { tile: Tile { rows, tokens }, scheduler, epilogue, ref formats } => {
                let name =
                    format!("Int8Gemm<{rows}, {tokens}, {epilogue}, {scheduler:?}, {}>", list(formats));
                Spec::new(
                    name,
                    &[
                        "matmul/int8/gemm",
                        "matmul/invariant_scheduler",
                        "matmul/half_rows",
                        "moe/outputs",
                        "moe/scheduler",
                    ],
                )
                .formats(formats)
                .block(rows / STRIP / 2)
                .registers(255)
                .shared_bytes(2 * tokens * BLOCK_K * size_of::<u16>())
            }
        }
    }
}

pub(super) fn list(formats: &[TensorType]) -> String {
    Vec::from_iter(formats.iter().map(|format| format.name())).join(", ")
}

/// Writes the type in C++.
impl fmt::Display for EpilogueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows { add, even_width } => write!(f, "ToRows<{add}, {even_width}>"),
            Self::HalfRows { kind, even_width } => write!(f, "ToHalfRows<{kind:?}Pairs, {even_width}>"),
            Self::CappedRows { even_width } => write!(f, "ToCappedRows<{even_width}>"),
            Self::Parts { even_widths } => write!(f, "ToParts<{even_widths}>"),
            Self::Glu(activation) => write!(f, "ToGlu<{activation:?}>"),
            Self::GatedRows(activation) => write!(f, "ToGatedRows<{activation:?}>"),
            Self::Attention { padded_head } => write!(f, "ToAttention<{padded_head}>"),
            Self::Combined => write!(f, "ToCombined"),
            Self::SortedOutputs => write!(f, "SortedOutputs"),
        }
    }
}
