//! The launches of one projection: a matvec for one token, and a matmul for more.

use gruffle_core::Result;

use crate::driver::Address;
use crate::kernel::args::{self, pack};
use crate::kernel::{Epilogue, Kernel, Launch, TOKEN_PADDING};
use crate::resources::{Allocate, Fill, constant};
use crate::target::Target;
use crate::tiling::{Problem, Streaming, Tile, Tiling};
use crate::weights::{CHUNK, Matrix, ROW_PADDING, STRIP};

/// Room for the activations that a projection reads: an operand, or one row of f32 if there is one token.
#[derive(Clone, Copy, Debug)]
pub struct Packed {
    bytes: Address,
    scales: Address,
    pub row: Address,
    /// The tokens that each chunk has room for, if that does not follow the step.
    fixed_tokens: Option<usize>,
}

impl Packed {
    /// For a writer that fills every column and sets the scales.
    pub fn scaled(tokens: usize, columns: usize, allocate: &mut Allocate) -> Result<Self> {
        Self::allocate(tokens, columns, Fill::Scratch, allocate)
    }

    /// For a writer that sets no scales and leaves the padding alone, which must then stay in its place.
    pub fn unscaled(tokens: usize, columns: usize, allocate: &mut Allocate) -> Result<Self> {
        Ok(Self { fixed_tokens: Some(tokens), ..Self::allocate(tokens, columns, Fill::Zeros, allocate)? })
    }

    fn allocate(tokens: usize, columns: usize, fill: Fill, allocate: &mut Allocate) -> Result<Self> {
        let widest_tile = Tile::ALL[Tile::ALL.len() - 1].tokens;
        Ok(Self {
            bytes: allocate("activations", columns.div_ceil(CHUNK) * chunk_bytes(tokens), fill)?,
            scales: constant(allocate, "activations", &vec![1_f32; tokens.next_multiple_of(widest_tile)])?,
            row: allocate("activations", columns * size_of::<f32>(), Fill::Scratch)?,
            fixed_tokens: None,
        })
    }

    pub fn operand(&self, tokens: usize) -> args::Operand {
        let chunk_bytes = chunk_bytes(self.fixed_tokens.unwrap_or(tokens)) as i64;
        args::Operand { bytes: self.bytes, scales: self.scales, chunk_bytes }
    }
}

fn chunk_bytes(tokens: usize) -> usize {
    tokens.next_multiple_of(TOKEN_PADDING) * CHUNK * size_of::<u16>()
}

/// What a projection multiplies.
#[derive(Clone, Copy)]
pub enum Input {
    /// Rows of f32. Without a norm the gains are null.
    Rows {
        rows: Address,
        gains: Address,
        epsilon: f32,
    },
    Packed(Packed),
}

/// An epilogue with its arguments.
pub struct Output(pub Epilogue, pub Vec<u8>);

impl Output {
    pub fn rows(out: Address, width: usize, add: bool) -> Self {
        Self(Epilogue::Rows { add, even_width: width.is_multiple_of(2) }, pack![out, width as i64])
    }
}

/// The memory that projections share.
#[derive(Clone, Copy, Debug)]
pub struct Projector {
    target: Target,
    prepared: Packed,
    partial_sums: Address,
    arrivals: Address,
}

impl Projector {
    /// `columns` is the most that any [`Input::Rows`] has.
    pub fn allocate(target: &Target, tokens: usize, columns: usize, allocate: &mut Allocate) -> Result<Self> {
        let largest_tile = Tile::ALL.iter().map(|tile| tile.sums()).max().unwrap_or(0) * size_of::<f32>();
        let warps = target.multiprocessors * ROW_PADDING / STRIP;
        Ok(Self {
            target: *target,
            prepared: Packed::scaled(tokens, columns, allocate)?,
            partial_sums: allocate("partial sums", target.multiprocessors * largest_tile, Fill::Scratch)?,
            arrivals: allocate("partial sums", warps * size_of::<u32>(), Fill::Zeros)?,
        })
    }

    /// Token counts that between them need every kernel that any count up to `most` needs.
    pub fn token_counts(most: usize) -> impl Iterator<Item = usize> {
        Tile::widths().chain((128..most).step_by(128)).chain([most]).filter(move |&count| count <= most)
    }

    pub fn launches(
        &self,
        matrix: &Matrix,
        input: Input,
        output: Output,
        tokens: usize,
    ) -> Result<Vec<Launch>> {
        let columns = matrix.columns as i32;
        let rows = match input {
            Input::Rows { rows, gains, epsilon } => args::Input { rows, gains, columns, epsilon },
            Input::Packed(packed) => args::Input { rows: packed.row, gains: 0, columns, epsilon: 0.0 },
        };
        Ok(match input {
            _ if tokens == 1 => vec![self.matvec(matrix, rows, output)?],
            Input::Packed(packed) => vec![self.matmul(matrix, packed.operand(tokens), output, tokens)],
            Input::Rows { .. } => {
                let operand = self.prepared.operand(tokens);
                // Pairs write whole sectors, but their blocks are too large to fit beside a narrow matmul's.
                let each = if tokens > 256 { 2 } else { 1 };
                let arguments = pack![rows, operand, tokens as i64];
                let prepare = Launch {
                    kernel: Kernel::Prepare { tokens: each },
                    blocks: tokens.div_ceil(each),
                    arguments,
                };
                vec![prepare, self.matmul(matrix, operand, output, tokens)]
            }
        })
    }

    fn matvec(&self, matrix: &Matrix, input: args::Input, Output(epilogue, after): Output) -> Result<Launch> {
        let (streaming, slots) = Streaming::choose(matrix.chunks(), matrix.slab_bytes, &self.target)?;
        let counts = [matrix.rows.div_ceil(STRIP) as i32, slots as i32];
        Ok(Launch {
            kernel: Kernel::Matvec {
                streaming,
                norm: input.gains != 0,
                epilogue,
                formats: matrix.formats.clone(),
            },
            blocks: self.target.multiprocessors,
            arguments: [pack![matrix.args, input, counts], after].concat(),
        })
    }

    fn matmul(
        &self,
        matrix: &Matrix,
        operand: args::Operand,
        Output(epilogue, after): Output,
        tokens: usize,
    ) -> Launch {
        let problem =
            Problem { rows: matrix.rows, chunks: matrix.chunks(), tokens, slab_bytes: matrix.slab_bytes };
        let tiling = Tiling::choose(problem, &self.target);
        let schedule = args::Schedule {
            partial_sums: self.partial_sums,
            arrivals: self.arrivals,
            row_tiles: tiling.row_tiles as i32,
            token_tiles: tiling.token_tiles as i32,
            band: tiling.band as i32,
            whole_tiles: tiling.whole_tiles as i32,
            team: tiling.team as i32,
            chunks: matrix.args.chunks,
        };
        Launch {
            kernel: Kernel::Matmul {
                tile: tiling.tile,
                leaves_room: tiling.leaves_room(problem, &self.target),
                epilogue,
                formats: matrix.formats.clone(),
            },
            blocks: self.target.multiprocessors,
            arguments: [pack![matrix.args, operand, schedule, tokens as i64], after].concat(),
        }
    }
}
