//! The scratch memory that matmuls share, and their launches.

use gruffle_core::Result;

use super::activations::{ActivationBuffer, ActivationType};
use super::operands::{MatmulInput, MatmulOutput};
use crate::driver::{Address, Allocator, Fill, Purpose};
use crate::heuristics::matmul::{GemmConfig, GemmShape, Int8GemvConfig, ROW_PADDING, Tile, WgmmaGemvConfig};
use crate::heuristics::moe::MoeTiling;
use crate::kernel::Launch;
use crate::kernel::matmul::{
    Int8Gemm, Int8Gemv, MatmulKernel, NormToF16, NormToInt8, RowGather, SchedulerType, TileScheduler,
    WgmmaGemm, WgmmaGemv,
};
use crate::kernel::moe::MoeTileScheduler;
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
}

/// How a step's sorted assignments meet a matrix of experts.
pub struct GroupedGemm {
    pub tiling: MoeTiling,
    /// The row of the input for each sorted row.
    pub gather: RowGather,
    pub scheduler: MoeTileScheduler,
}

/// A GEMM's grid, and what hands out its tiles.
struct GemmGrid {
    tile: Tile,
    co_resident: bool,
    blocks: usize,
    scheduler_type: SchedulerType,
    scheduler: AnyTwin,
}

/// Room for a GEMM's activations and for its split-K reduction. Matmuls run one after another, so they share it.
#[derive(Clone, Copy, Debug)]
pub struct MatmulWorkspace {
    target: Target,
    f16: ActivationBuffer,
    int8: ActivationBuffer,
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
        let blocks = GemmConfig::blocks(target);
        let largest_tile = Tile::all(target).iter().map(|tile| tile.accumulators()).max().unwrap_or(0);
        let warps = blocks * ROW_PADDING / STRIP;
        Ok(Self {
            target: *target,
            f16: ActivationBuffer::allocate(ActivationType::F16, tokens, widths.f16, Fill::Nan, allocator)?,
            int8: ActivationBuffer::allocate(
                ActivationType::Int8,
                tokens,
                widths.int8,
                Fill::Nan,
                allocator,
            )?,
            split_k_partials: allocator.scratch::<f32>(SPLIT_K, blocks * largest_tile)?,
            split_k_arrivals: allocator.allocate(SPLIT_K, warps * size_of::<u32>(), Fill::Zeros)?,
        })
    }

    /// The launches of a matmul of at least one token.
    pub fn matmul(
        &self,
        matrix: &ResidentMatrix,
        input: MatmulInput,
        output: MatmulOutput,
        tokens: usize,
    ) -> Result<Vec<Launch>> {
        Ok(match tokens {
            1 => vec![self.gemv(matrix, input, output)?],
            _ => self.gemm(
                matrix,
                input,
                RowGather::default(),
                output,
                tokens,
                self.dense_grid(matrix, tokens),
            ),
        })
    }

    /// The launches of a grouped GEMM, which is the dense GEMM with another tile scheduler.
    pub fn grouped_gemm(
        &self,
        matrix: &ResidentMatrix,
        input: MatmulInput,
        output: MatmulOutput,
        GroupedGemm { tiling, gather, scheduler }: GroupedGemm,
    ) -> Vec<Launch> {
        let grid = GemmGrid {
            tile: tiling.tile,
            co_resident: tiling.is_co_resident(&self.target),
            blocks: tiling.blocks(scheduler.row_tiles as usize, &self.target),
            scheduler_type: SchedulerType::MoeTileScheduler,
            scheduler: Box::new(scheduler),
        };
        self.gemm(matrix, input, gather, output, tiling.padded_rows, grid)
    }

    fn gemv(&self, matrix: &ResidentMatrix, input: MatmulInput, output: MatmulOutput) -> Result<Launch> {
        let MatmulOutput { epilogue: epilogue_type, arguments: epilogue, .. } = output;
        let formats = matrix.formats.clone();
        let prologue = input.prologue(matrix);
        let strips = matrix.rows.div_ceil(STRIP) as i32;
        let blocks = self.target.sm_count;
        Ok(if self.target.has.tma && self.target.has.f16_activations {
            let (config, stages) =
                WgmmaGemvConfig::choose(matrix.k_blocks(), matrix.slab_bytes, &self.target)?;
            let norm = prologue.norm_weights != 0;
            Launch::new(
                MatmulKernel::WgmmaGemv { config, norm, epilogue: epilogue_type, formats },
                blocks,
                WgmmaGemv { matrix: matrix.args, prologue, strips, stages: stages as i32, epilogue },
            )
        } else {
            let split_k = Int8GemvConfig::choose(matrix.k_blocks(), &self.target)?.split_k as i32;
            Launch::new(
                MatmulKernel::Int8Gemv { epilogue: epilogue_type, formats },
                blocks,
                Int8Gemv { matrix: matrix.args, prologue, strips, split_k, epilogue },
            )
        })
    }

    fn dense_grid(&self, matrix: &ResidentMatrix, tokens: usize) -> GemmGrid {
        let shape = GemmShape {
            rows: matrix.rows,
            k_blocks: matrix.k_blocks(),
            tokens,
            slab_bytes: matrix.slab_bytes,
        };
        let config = GemmConfig::choose(shape, &self.target);
        GemmGrid {
            tile: config.tile,
            co_resident: config.is_co_resident(shape, &self.target),
            blocks: GemmConfig::blocks(&self.target),
            scheduler_type: SchedulerType::TileScheduler,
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

    /// The GEMM, after the kernels that make whichever activations it needs and does not have.
    fn gemm(
        &self,
        matrix: &ResidentMatrix,
        input: MatmulInput,
        gather: RowGather,
        output: MatmulOutput,
        tokens: usize,
        grid: GemmGrid,
    ) -> Vec<Launch> {
        let prologue = input.prologue(matrix);
        let ready_f16 = input.ready_f16(tokens);
        let f16_activations = ready_f16.unwrap_or(self.f16.for_step(tokens));
        let int8_activations = self.int8.for_step(tokens);
        let mut launches = Vec::new();
        if reads_f16(matrix, &self.target) && ready_f16.is_none() {
            // Pairs of tokens write whole sectors, but their blocks are too large to fit beside a narrow GEMM's.
            let block_tokens = if tokens > 256 { 2 } else { 1 };
            let headroom = output.headroom;
            launches.push(Launch::new(
                MatmulKernel::NormToF16 { block_tokens },
                tokens.div_ceil(block_tokens),
                NormToF16 { prologue, gather, activations: f16_activations, headroom, tokens: tokens as i64 },
            ));
        }
        if reads_int8(matrix, &self.target) {
            let arguments = NormToInt8 { prologue, gather, activations: int8_activations };
            launches.push(Launch::new(MatmulKernel::NormToInt8, tokens, arguments));
        }

        let GemmGrid { tile, co_resident, blocks, scheduler_type, scheduler } = grid;
        let MatmulOutput { epilogue: epilogue_type, arguments: epilogue, .. } = output;
        let formats = matrix.formats.clone();
        launches.push(if self.target.has.wgmma {
            Launch::new(
                MatmulKernel::WgmmaGemm {
                    tile,
                    co_resident,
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
        });
        launches
    }
}
