//! How a projection's work is cut up for the multiprocessors.

use gruffle_core::{Error, Result};

use crate::kernel::args::BARRIER_BYTES;
use crate::target::Target;
use crate::tune::get;
use crate::weights::{CHUNK, STRIP};

/// The part of a matmul's output that a block computes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub rows: usize,
    pub tokens: usize,
}

impl Tile {
    /// Narrowest first.
    pub const ALL: [Self; 6] = [
        Self { rows: 128, tokens: 16 },
        Self { rows: 128, tokens: 32 },
        Self { rows: 128, tokens: 64 },
        Self { rows: 128, tokens: 128 },
        Self { rows: 256, tokens: 128 },
        Self { rows: 128, tokens: 256 },
    ];
    /// The warps that multiply.
    pub const MULTIPLYING_WARPS: usize = 8;

    pub fn sums(self) -> usize {
        self.rows * self.tokens
    }

    /// Two more warps copy. The largest tiles need the registers of a whole warpgroup of those.
    pub fn warps(self) -> usize {
        Self::MULTIPLYING_WARPS + if self.sums() > 128 * 128 { 4 } else { 2 }
    }

    /// Narrow tiles wait for memory, so they leave half of a multiprocessor to the next kernel's copies.
    pub fn blocks(self) -> usize {
        if self.tokens <= get("half", 32) { 2 } else { 1 }
    }

    /// What a chunk takes in shared memory.
    fn slot_bytes(self, slab_bytes: usize) -> usize {
        self.tokens * CHUNK * size_of::<u16>() + self.rows / STRIP * slab_bytes
    }

    /// Clocks for a chunk.
    fn chunk_time(self, slab_bytes: usize, target: &Target) -> usize {
        let slots = target.shared_bytes_each(self.blocks()) / (self.slot_bytes(slab_bytes) + BARRIER_BYTES);
        let tensor_cores = self.sums() / 16;
        let unpacking = self.rows / STRIP * get("unpack", 40);
        let copying = self.slot_bytes(slab_bytes) / get("l2", 36);
        let time = (tensor_cores + get("overhead", 150)).max(unpacking).max(copying);
        if slots > 2 { time } else { time * 5 / 4 }
    }
}

/// A matmul's shape.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub rows: usize,
    pub chunks: usize,
    pub tokens: usize,
    pub slab_bytes: usize,
}

/// A matmul's tiles, and how blocks get them: see `kernels/matmul/schedule.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub tile: Tile,
    pub row_tiles: usize,
    pub token_tiles: usize,
    pub band: usize,
    pub whole_tiles: usize,
    pub share: usize,
}

impl Tiling {
    /// The tiling that a model of the clocks finds quickest.
    pub fn choose(problem: Problem, target: &Target) -> Self {
        let enough = Tile::ALL.iter().map(|tile| tile.tokens).find(|&tokens| tokens >= problem.tokens);
        let suits = |tile: &Tile| {
            enough.is_none_or(|tokens| tile.tokens <= tokens) && tile.tokens >= enough.unwrap_or(128).min(128)
        };
        let forced =
            |tile: &Tile| problem.tokens <= 128 || get("tile", 0) == 0 || Tile::ALL[get("tile", 0)] == *tile;
        let tilings = Tile::ALL
            .into_iter()
            .filter(suits)
            .filter(forced)
            .flat_map(|tile| Self::candidates(tile, problem, target));
        tilings
            .min_by_key(|tiling| tiling.time(problem, target))
            .expect("some tile suits any number of tokens")
    }

    /// With no shared tiles; with the last round's shared by equal teams; and with them spread over all blocks.
    fn candidates(tile: Tile, problem: Problem, target: &Target) -> Vec<Self> {
        const BAND_BYTES: usize = 8 << 20;
        const LEAST_SHARE: usize = 4;
        let (row_tiles, token_tiles) =
            (problem.rows.div_ceil(tile.rows), problem.tokens.div_ceil(tile.tokens));
        let (tiles, blocks) = (row_tiles * token_tiles, target.multiprocessors);
        let band =
            (BAND_BYTES * get("band", 2) / 2 / (tile.tokens * problem.chunks * CHUNK * size_of::<u16>()))
                .clamp(1, token_tiles);
        let band = band.max(get("minband", 512) / tile.tokens).min(token_tiles);
        let whole = Self { tile, row_tiles, token_tiles, band, whole_tiles: tiles, share: 0 };
        let left = tiles % blocks;
        if left == 0 {
            return vec![whole];
        }
        let shares = [problem.chunks.div_ceil(blocks / left), (left * problem.chunks).div_ceil(blocks)];
        let shared =
            shares.map(|share| Self { whole_tiles: tiles - left, share: share.max(LEAST_SHARE), ..whole });
        match get("split", 9) {
            0 => return vec![whole],
            1 => return vec![shared[0]],
            2 => return vec![shared[1]],
            _ => {}
        }
        [whole].into_iter().chain(shared.into_iter().filter(|tiling| tiling.share < problem.chunks)).collect()
    }

    /// Clocks until the last block is done.
    fn time(&self, problem: Problem, target: &Target) -> usize {
        let chunk = self.tile.chunk_time(problem.slab_bytes, target);
        let epilogue = 500 + self.tile.sums() / 10;
        let whole = self.whole_tiles.div_ceil(target.multiprocessors) * (problem.chunks * chunk + epilogue);
        if self.share == 0 {
            return whole;
        }
        let ragged = usize::from(!problem.chunks.is_multiple_of(self.share));
        let (stores, loads) = (1 + ragged, problem.chunks.div_ceil(self.share) + ragged);
        let exchange =
            stores * get("atomic", 1500) + (stores + loads) * self.tile.sums() / get("partial", 10);
        whole + self.share * chunk + exchange + epilogue
    }
}

/// The blocks of a matvec: see `kernels/matmul/matvec.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Streaming {
    /// Those that multiply.
    pub warps: usize,
    /// That fit into a multiprocessor.
    pub blocks: usize,
}

impl Streaming {
    /// The size of the kernel's `Chunk`.
    pub const CHUNK_BYTES: usize = 272;

    /// The most warps that leave a ring of several slots, and how many those are.
    pub fn choose(chunks: usize, slab_bytes: usize, target: &Target) -> Result<(Self, usize)> {
        let choices = [(16, 2), (8, 2), (4, 2), (8, 1), (4, 1)].map(|(warps, blocks)| Self { warps, blocks });
        let slots = |choice: Self| {
            let taken = choice.sums_bytes(target) + chunks * Self::CHUNK_BYTES;
            target.shared_bytes_each(choice.blocks).saturating_sub(taken)
                / (choice.warps * slab_bytes + BARRIER_BYTES)
        };
        let roomy = choices
            .into_iter()
            .filter(|c| c.warps <= get("warps", 16))
            .map(|choice| (choice, slots(choice).min(get("slots", 99))))
            .find(|&(_, slots)| slots >= get("minslots", 3));
        roomy.ok_or_else(|| {
            Error::Unsupported(format!("rows of {} weights are too long for the GPU", chunks * CHUNK))
        })
    }

    /// The size of the kernel's `Sums`.
    pub fn sums_bytes(self, target: &Target) -> usize {
        const ROUND: usize = 8;
        (self.warps * ROUND * STRIP + target.lanes) * size_of::<f32>()
    }
}
