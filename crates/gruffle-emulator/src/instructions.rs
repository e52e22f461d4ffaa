//! What the lanes of a warp do together, by the definitions in the PTX ISA.

use std::array::from_fn;
use std::ops::{Add, Mul};

use half::f16;
use half::slice::HalfFloatSliceExt;

/// Twin of `emulator::Instruction`. Where a warp may diverge, those that come first here run first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
#[allow(dead_code, reason = "kernels make these")]
pub enum Instruction {
    /// Gives the `wide` of lane `index`.
    Shuffle,
    /// Gives the number of lanes whose `index` is not zero.
    Vote,
    SyncWarp,
    /// Each of the first `8 * index` lanes has the address of a row as its `wide`.
    LoadMatrices,
    LoadMatricesTransposed,
    MmaM16N8K8F16,
    MmaM16N8K16F16,
    MmaM16N8K4Tf32,
    MmaM8N8K16S8,
    MmaM16N8K16S8,
    MmaM16N8K32S8,
    /// Gives the number of the block's threads whose `index` is not zero.
    SyncBlock,
}

/// Twin of `emulator::Registers`: one lane's operands, which its results replace.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Registers {
    pub wide: u64,
    pub index: u32,
    pub a: [u32; 4],
    pub b: [u32; 2],
    pub sums: [u32; 4],
}

/// The lanes of a warp, with none for one that takes no part.
pub type Lanes<'a> = [Option<&'a mut Registers>];

/// The most lanes that a warp has.
pub const MAX_LANES: usize = 64;
/// A core matrix has 8 rows of 4 words, of which lane 4g + t holds word t of row g.
const CORE_ROWS: usize = 8;
const ROW_WORDS: usize = 4;
const CORE_LANES: usize = CORE_ROWS * ROW_WORDS;

/// Runs any instruction that needs no other warp.
///
/// # Safety
/// The rows of matrices to load are readable.
pub unsafe fn execute(instruction: Instruction, lanes: &mut Lanes) -> Result<(), String> {
    match instruction {
        Instruction::Shuffle => shuffle(lanes),
        Instruction::Vote => give_count(count_votes(lanes), lanes),
        Instruction::SyncWarp | Instruction::SyncBlock => {}
        // SAFETY: the caller's promise.
        Instruction::LoadMatrices => unsafe { load_matrices(whole(lanes)?, false) },
        // SAFETY: the caller's promise.
        Instruction::LoadMatricesTransposed => unsafe { load_matrices(whole(lanes)?, true) },
        Instruction::MmaM16N8K8F16 => multiply::<f32, 8>(whole(lanes)?, 2, 1),
        Instruction::MmaM16N8K16F16 => multiply::<f32, 8>(whole(lanes)?, 2, 2),
        Instruction::MmaM16N8K4Tf32 => multiply::<f32, 4>(whole(lanes)?, 2, 1),
        Instruction::MmaM8N8K16S8 => multiply::<i32, 16>(whole(lanes)?, 1, 1),
        Instruction::MmaM16N8K16S8 => multiply::<i32, 16>(whole(lanes)?, 2, 1),
        Instruction::MmaM16N8K32S8 => multiply::<i32, 16>(whole(lanes)?, 2, 2),
    }
    Ok(())
}

pub fn count_votes(lanes: &Lanes) -> u32 {
    lanes.iter().flatten().map(|lane| u32::from(lane.index != 0)).sum()
}

pub fn give_count(count: u32, lanes: &mut Lanes) {
    lanes.iter_mut().flatten().for_each(|lane| lane.index = count);
}

/// A shuffle from a lane that takes no part is undefined, so here it gives garbage.
fn shuffle(lanes: &mut Lanes) {
    let mut offered = [u64::MAX; MAX_LANES];
    for (value, lane) in offered.iter_mut().zip(&*lanes) {
        *value = lane.as_ref().map_or(*value, |lane| lane.wide);
    }
    for lane in lanes.iter_mut().flatten() {
        lane.wide = offered[lane.index as usize % MAX_LANES];
    }
}

type Warp<'a> = [&'a mut Registers; CORE_LANES];

fn whole<'a>(lanes: &'a mut Lanes) -> Result<Warp<'a>, String> {
    if lanes.len() != CORE_LANES || lanes.iter().any(Option::is_none) {
        return Err(format!("a matrix instruction needs a whole warp of {CORE_LANES} lanes"));
    }
    let mut lanes = lanes.iter_mut().flatten();
    Ok(from_fn(|_| &mut **lanes.next().expect("they were counted")))
}

unsafe fn load_matrices(mut warp: Warp, transposed: bool) {
    for matrix in 0..warp[0].index as usize {
        // SAFETY: the caller's promise.
        let row = |row: usize| unsafe { (warp[matrix * CORE_ROWS + row].wide as *const [u16; 8]).read() };
        let rows: [_; CORE_ROWS] = from_fn(row);
        for (lane, registers) in warp.iter_mut().enumerate() {
            let (g, t) = (lane / ROW_WORDS, lane % ROW_WORDS);
            let [low, high] = [2 * t, 2 * t + 1].map(|i| if transposed { rows[i][g] } else { rows[g][i] });
            registers.a[matrix] = u32::from(low) | u32::from(high) << 16;
        }
    }
}

/// What a product is summed in, where a row of a core matrix holds `DEPTH` factors.
trait Sum<const DEPTH: usize>: bytemuck::Pod + Add<Output = Self> + Mul<Output = Self> {
    fn widen(core: &[u32; CORE_LANES]) -> [[Self; DEPTH]; CORE_ROWS];
}

impl Sum<8> for f32 {
    fn widen(core: &[u32; CORE_LANES]) -> [[Self; 8]; CORE_ROWS] {
        let mut rows = [[0.0; 8]; CORE_ROWS];
        bytemuck::cast_slice::<_, f16>(core).convert_to_f32_slice(rows.as_flattened_mut());
        rows
    }
}

impl Sum<4> for f32 {
    fn widen(core: &[u32; CORE_LANES]) -> [[Self; 4]; CORE_ROWS] {
        bytemuck::cast(core.map(|bits| bits >> 13 << 13))
    }
}

impl Sum<16> for i32 {
    fn widen(core: &[u32; CORE_LANES]) -> [[Self; 16]; CORE_ROWS] {
        bytemuck::cast::<_, [[i8; 16]; CORE_ROWS]>(*core).map(|row| row.map(Self::from))
    }
}

/// An MMA: acc += a * b. The core matrices of `a` go down and then along K, and `b` comes transposed. Of each
/// 8 x 8 part of the accumulators, lane 4g + t has columns 2t and 2t + 1 of row g.
fn multiply<S: Sum<DEPTH>, const DEPTH: usize>(mut warp: Warp, cores_tall: usize, cores_deep: usize) {
    for along in 0..cores_deep {
        let columns = S::widen(&from_fn(|lane| warp[lane].b[along]));
        let b: [[S; CORE_ROWS]; DEPTH] = from_fn(|k| from_fn(|column| columns[column][k]));
        for down in 0..cores_tall {
            let a = S::widen(&from_fn(|lane| warp[lane].a[along * cores_tall + down]));
            for (row, quad) in a.iter().zip(warp.chunks_exact_mut(ROW_WORDS)) {
                let mut sums: [S; CORE_ROWS] =
                    from_fn(|n| bytemuck::cast(quad[n / 2].sums[2 * down + n % 2]));
                for (&factor, b) in row.iter().zip(&b) {
                    sums = from_fn(|n| sums[n] + factor * b[n]);
                }
                for (n, sum) in sums.into_iter().enumerate() {
                    quad[n / 2].sums[2 * down + n % 2] = bytemuck::cast(sum);
                }
            }
        }
    }
}
