//! The scratch memory that GEMMs share, and their launches.

use gruffle_core::Result;

use super::activations::ActivationBuffer;
use super::convert::{ConvertedRows, convert};
use super::input::GemmInput;
use super::output::MatmulOutput;
use crate::driver::{Address, Allocator, Fill, Purpose};
use crate::heuristics::matmul::{GemmConfig, ROW_PADDING, Tile};
use crate::heuristics::moe::MoeTiling;
use crate::kernel::Launch;
use crate::kernel::matmul::{
    ActivationType, Activations, Headroom, Int8Gemm, MatmulKernel, SchedulerType, TileScheduler, WgmmaGemm,
};
use crate::kernel::moe::{GatherByExpert, MoeKernel, MoeTileScheduler};
use crate::kernel::prologue::RowScatter;
use crate::target::Target;
use crate::target::constants::STRIP;
use crate::target::twin::AnyTwin;
use crate::weights::ResidentMatrix;

fn reads_f16(matrix: &ResidentMatrix, target: &Target) -> bool {
    target.has.f16_activations || matrix.has_floats()
}

fn reads_int8(matrix: &ResidentMatrix, target: &Target) -> bool {
    !target.has.f16_activations && matrix.has_quantized()
}

fn activation_types(
    matrix: &ResidentMatrix,
    target: &Target,
) -> impl Iterator<Item = ActivationType> + use<> {
    let f16 = reads_f16(matrix, target).then_some(ActivationType::F16);
    f16.into_iter().chain(reads_int8(matrix, target).then_some(ActivationType::Int8))
}

/// The most columns that a workspace's GEMMs convert to activations of each type.
#[derive(Clone, Copy, Debug, Default)]
pub struct ActivationWidths {
    f16: usize,
    int8: usize,
}

impl ActivationWidths {
    /// Makes room for a matrix's input, unless the kernel before it writes the activations itself.
    pub fn include(&mut self, matrix: &ResidentMatrix, is_fused: bool, target: &Target) {
        if reads_f16(matrix, target) && !(is_fused && target.has.f16_activations) {
            self.f16 = self.f16.max(matrix.columns);
        }
        if reads_int8(matrix, target) {
            self.int8 = self.int8.max(matrix.columns);
        }
    }

    /// The widths of a grouped GEMM's sorted activations, given those before the sort. On wgmma it has none.
    pub fn once_sorted(self, target: &Target) -> Self {
        if target.has.wgmma { Self::default() } else { self }
    }
}

/// How a step's sorted assignments meet a matrix of experts.
pub struct GroupedGemm {
    pub tiling: MoeTiling,
    /// How the input's rows become sorted rows, unless an earlier grouped GEMM has left them sorted.
    pub unsorted: Option<UnsortedInput>,
    pub scheduler: MoeTileScheduler,
}

/// The input of a mixture's first grouped GEMM.
#[derive(Clone, Copy)]
pub struct UnsortedInput {
    pub scatter: RowScatter,
    /// The room for its activations before they are sorted.
    pub staging: GemmActivations,
}

/// Room for a GEMM's activations of either type.
#[derive(Clone, Copy, Debug)]
pub struct GemmActivations {
    f16: ActivationBuffer,
    int8: ActivationBuffer,
}

impl GemmActivations {
    pub fn allocate(tokens: usize, widths: ActivationWidths, allocator: &mut dyn Allocator) -> Result<Self> {
        Ok(Self {
            f16: ActivationBuffer::allocate(ActivationType::F16, tokens, widths.f16, Fill::Nan, allocator)?,
            int8: ActivationBuffer::allocate(
                ActivationType::Int8,
                tokens,
                widths.int8,
                Fill::Nan,
                allocator,
            )?,
        })
    }

    fn for_step(&self, kind: ActivationType, tokens: usize) -> Activations {
        if kind == ActivationType::F16 { self.f16 } else { self.int8 }.for_step(tokens)
    }
}

/// A GEMM's grid, and what hands out its tiles.
struct GemmGrid {
    tile: Tile,
    co_resident: bool,
    /// Whether the GEMM gathers its tokens from activations that are not sorted.
    gathers: bool,
    blocks: usize,
    scheduler_type: SchedulerType,
    scheduler: AnyTwin,
}

/// Room for a GEMM's activations and for its split-K reduction. Matmuls run one after another, so they share it.
#[derive(Clone, Copy, Debug)]
pub struct MatmulWorkspace {
    target: Target,
    activations: GemmActivations,
    split_k_partials: Address,
    split_k_arrivals: Address,
}

impl MatmulWorkspace {
    pub fn allocate(
        target: &Target,
        tokens: usize,
        widths: ActivationWidths,
        allocator: &mut dyn Allocator,
    ) -> Result<Self> {
        const SPLIT_K: Purpose = Purpose::Workspace("partial sums");
        let splits = GemmConfig::most_splits(target);
        let largest_tile = Tile::all(target).iter().map(|tile| tile.accumulators()).max().unwrap_or(0);
        let warps = splits * ROW_PADDING / STRIP;
        Ok(Self {
            split_k_partials: allocator.scratch::<f32>(SPLIT_K, splits * largest_tile)?,
            split_k_arrivals: allocator.allocate(SPLIT_K, warps * size_of::<u32>(), Fill::Zeros)?,
            ..Self::for_grouped_gemms(target, tokens, widths, allocator)?
        })
    }

    /// A grouped GEMM has no split-K, so it needs room for its activations alone.
    pub fn for_grouped_gemms(
        target: &Target,
        tokens: usize,
        widths: ActivationWidths,
        allocator: &mut dyn Allocator,
    ) -> Result<Self> {
        let activations = GemmActivations::allocate(tokens, widths, allocator)?;
        Ok(Self { target: *target, activations, split_k_partials: 0, split_k_arrivals: 0 })
    }

    /// The launches of a GEMM, after those that make whichever activations it needs and does not have.
    pub fn dense_gemm(
        &self,
        matrix: &ResidentMatrix,
        input: GemmInput,
        output: MatmulOutput,
        tokens: usize,
    ) -> Vec<Launch> {
        let mut launches = self.convert_in_order(matrix, input, output.headroom, tokens);
        launches.push(self.gemm(matrix, input, output, tokens, self.dense_grid(matrix, tokens)));
        launches
    }

    /// The launches of two GEMMs of the same f16 activations, of which only the second may have a GLU.
    pub fn dense_gemms(
        &self,
        input: GemmInput,
        gemms: [(&ResidentMatrix, MatmulOutput); 2],
        tokens: usize,
    ) -> Vec<Launch> {
        let mut launches = self.convert_in_order(gemms[1].0, input, gemms[1].1.headroom, tokens);
        launches.extend(gemms.map(|(matrix, output)| {
            self.gemm(matrix, input, output, tokens, self.dense_grid(matrix, tokens))
        }));
        launches
    }

    /// The launches of a grouped GEMM, which is the dense GEMM with another tile scheduler.
    pub fn grouped_gemm(
        &self,
        matrix: &ResidentMatrix,
        mut input: GemmInput,
        output: MatmulOutput,
        GroupedGemm { tiling, unsorted, scheduler }: GroupedGemm,
    ) -> Vec<Launch> {
        let tokens = tiling.padded_rows;
        let gathers = self.target.has.wgmma && unsorted.is_some();
        let mut launches = Vec::new();
        if let (GemmInput::Rows(row_input), Some(UnsortedInput { scatter, staging })) = (input, unsorted) {
            let rows = tiling.assignments / scatter.copies as usize;
            for kind in activation_types(matrix, &self.target) {
                let to = self.activations.for_step(kind, tokens);
                let from = Activations { scales: to.scales, ..staging.for_step(kind, rows) };
                let output = ConvertedRows {
                    activations: from,
                    by_token: gathers,
                    scatter,
                    headroom: output.headroom,
                };
                launches.push(convert(kind, row_input, [rows, matrix.columns], output, &self.target));
                if gathers {
                    input = GemmInput::F16(from);
                } else {
                    let eights = tiling.tile.tokens / 8;
                    let gather = GatherByExpert { from, to, sorted: scheduler, tile_eights: eights as i64 };
                    launches.push(Launch::new(
                        MoeKernel::GatherByExpert(kind),
                        tiling.token_tiles * eights,
                        gather,
                    ));
                }
            }
        } else {
            launches = self.convert_in_order(matrix, input, output.headroom, tokens);
        }
        let co_resident = tiling.is_co_resident(matrix.slab_bytes, &self.target);
        let grid = GemmGrid {
            tile: tiling.tile,
            co_resident,
            gathers,
            blocks: tiling.blocks(scheduler.row_tiles as usize, co_resident, &self.target),
            scheduler_type: SchedulerType::MoeTileScheduler,
            scheduler: Box::new(scheduler),
        };
        launches.push(self.gemm(matrix, input, output, tokens, grid));
        launches
    }

    /// The launches that make each row of the input the token of the same index.
    fn convert_in_order(
        &self,
        matrix: &ResidentMatrix,
        input: GemmInput,
        headroom: Headroom,
        tokens: usize,
    ) -> Vec<Launch> {
        let GemmInput::Rows(input) = input else { return Vec::new() };
        let scatter = RowScatter { copies: 1, ..RowScatter::default() };
        let launch = |kind| {
            let activations = self.activations.for_step(kind, tokens);
            convert(
                kind,
                input,
                [tokens, matrix.columns],
                ConvertedRows { activations, by_token: false, scatter, headroom },
                &self.target,
            )
        };
        activation_types(matrix, &self.target).map(launch).collect()
    }

    fn dense_grid(&self, matrix: &ResidentMatrix, tokens: usize) -> GemmGrid {
        let shape = matrix.gemm_shape(tokens);
        let config = GemmConfig::choose(shape, &self.target);
        GemmGrid {
            tile: config.tile,
            co_resident: config.is_co_resident(shape, &self.target),
            gathers: false,
            blocks: GemmConfig::blocks(&self.target),
            scheduler_type: match self.target.is_invariant {
                true => SchedulerType::InvariantScheduler,
                false => SchedulerType::TileScheduler,
            },
            scheduler: Box::new(TileScheduler {
                partials: self.split_k_partials,
                arrivals: self.split_k_arrivals,
                row_tiles: config.row_tiles as i32,
                token_tiles: config.token_tiles as i32,
                raster_group: config.raster_group as i32,
                whole_tiles: config.whole_tiles as i32,
                split_k: config.split_k as i32,
                k_blocks: matrix.args.k_blocks,
                tokens: tokens as i64,
            }),
        }
    }

    fn gemm(
        &self,
        matrix: &ResidentMatrix,
        input: GemmInput,
        output: MatmulOutput,
        tokens: usize,
        grid: GemmGrid,
    ) -> Launch {
        let GemmGrid { tile, co_resident, gathers, blocks, scheduler_type, scheduler } = grid;
        let own = |kind| self.activations.for_step(kind, tokens);
        let f16_activations =
            if let GemmInput::F16(ready) = input { ready } else { own(ActivationType::F16) };
        let int8_activations = own(ActivationType::Int8);
        let MatmulOutput { epilogue: epilogue_type, arguments: epilogue, .. } = output;
        let formats = matrix.formats.clone();
        if self.target.has.wgmma {
            Launch::new(
                MatmulKernel::WgmmaGemm {
                    tile,
                    co_resident,
                    gathers,
                    scheduler: scheduler_type,
                    epilogue: epilogue_type,
                    formats,
                },
                blocks,
                WgmmaGemm { matrix: matrix.args, activations: f16_activations, scheduler, epilogue },
            )
        } else {
            Launch::new(
                MatmulKernel::Int8Gemm { tile, scheduler: scheduler_type, epilogue: epilogue_type, formats },
                blocks,
                Int8Gemm { matrix: matrix.args, f16_activations, int8_activations, scheduler, epilogue },
            )
        }
    }
}
