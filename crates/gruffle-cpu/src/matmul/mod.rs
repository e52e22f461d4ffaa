//! Matmul: the dot product of each token's row with each row of a weight.
//!
//! A weight is repacked into panels of sixteen rows, one in each lane of a vector, so a panel and a token give
//! one line of the result. A task is a run of panels for a block of tokens. One token is limited by the
//! bandwidth of memory, and many by the integer multipliers.

pub mod experts;
pub mod float;
mod indexed;
mod integer;
mod job;
mod layout;
mod lookup;
mod rounded;
mod task;
mod weights;

use bytemuck::cast_slice_mut;
use gruffle_core::{Limits, Op, Program, Result};

use crate::elementwise::rows_per_task;
use crate::memory::{Buffer, Matrix};
use crate::pool::Pool;
use crate::simd::{Line, Simd, vectorised};
pub use job::Glu;
use job::Part;
use rounded::{Rounded, round_tile};
pub use weights::{Panels, Weights};

/// Columns that share a scale of the activations.
const STRIP: usize = 32;
const QUADS: usize = STRIP / 4;
/// Tokens whose integer sums are in registers together.
const TILE: usize = 4;
/// Up to this many tokens, unpacking the weights for each tile is cheaper than staging them.
const STREAMED_TOKENS: usize = 2 * TILE;
/// Tokens in a task. Their activations stay in the cache while its panels go by.
const TOKEN_BLOCK: usize = 128;

/// One strip of a panel, in which a weight is its group's `step * code + offset`.
trait Strip<S: Simd> {
    /// False if every offset is to be taken as zero.
    const HAS_OFFSETS: bool;

    fn codes(&self, simd: S, quad: usize) -> S::Bytes;
    fn step(&self, simd: S, group: usize) -> S::Floats;
    fn offset(&self, simd: S, group: usize) -> S::Floats;
}

/// Room for the rounded activations of any one matmul.
pub struct Scratch(Buffer<Rounded>);

impl Scratch {
    pub fn new(program: &Program, limits: Limits) -> Result<Self> {
        let widths = program.ops().filter_map(|(_, op)| match op {
            Op::Matmul { x, .. } => Some(program.width(x)),
            _ => None,
        });
        let sizes = [limits.tokens.next_multiple_of(TILE), widths.max().unwrap_or(0) / STRIP];
        Ok(Self(Buffer::new(&sizes, "activations")?))
    }

    pub fn memory(&self) -> usize {
        self.0.bytes()
    }

    fn round<S: Simd>(&mut self, simd: S, pool: &mut Pool, x: Matrix) -> &[Rounded] {
        let (tokens, strips) = (x.rows(), x.width / STRIP);
        if tokens == 1 {
            let rounded = &mut self.0[..strips];
            vectorised!(simd, round_tile::<1>(x, 0, cast_slice_mut(rounded)));
            return rounded;
        }
        let rounded = &mut self.0[..tokens.next_multiple_of(TILE) * strips];
        let task_tiles = rows_per_task(TILE * x.width);
        pool.chunks(cast_slice_mut(rounded), task_tiles * strips, |task, tiles| {
            for (index, tile) in tiles.chunks_mut(strips).enumerate() {
                vectorised!(simd, round_tile::<TILE>(x, (task * task_tiles + index) * TILE, tile));
            }
        });
        rounded
    }
}

/// Multiplies `x` by several weights in one job, each into its own result. With a `glu`, they are its gate and
/// its up.
pub fn multiply<'a, S: Simd>(
    simd: S,
    pool: &mut Pool,
    scratch: &mut Scratch,
    x: Matrix,
    products: Vec<(Panels<'a>, &'a mut [Line])>,
    glu: Option<Glu<'a>>,
) {
    let quantized = products.iter().any(|(weight, _)| weight.is_quantized());
    let rounded = if quantized { scratch.round(simd, pool, x) } else { &[] };
    let mut parts = Vec::new();
    Part::push_all(&mut parts, x, rounded, products.into_iter(), glu);
    job::compute(simd, pool, &parts);
}
