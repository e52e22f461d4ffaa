//! Chooses a GEMM's tile, its L2 rasterization and the split-K of its last wave: see `kernels/matmul/scheduler.cuh`.

use std::collections::BTreeSet;

use super::gemv::GEMV_MAX_TOKENS;
use super::slab::STAGE_BARRIER_BYTES;
use crate::target::Target;
use crate::target::constants::{BLOCK_K, STRIP};

/// Each format's rows in a matrix are padded with zeros to a multiple of the tallest tile, so a tile has one format.
pub const ROW_PADDING: usize = 256;

/// The part of a GEMM's output that a block computes at a time: rows of the weights by tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub rows: usize,
    pub tokens: usize,
}

impl Tile {
    /// The tiles of the wgmma GEMM, narrowest first.
    const WGMMA: [Self; 9] = [
        Self { rows: 256, tokens: 8 },
        Self { rows: 256, tokens: 16 },
        Self { rows: 256, tokens: 32 },
        Self { rows: 256, tokens: 64 },
        Self { rows: 128, tokens: 64 },
        Self { rows: 128, tokens: 96 },
        Self { rows: 128, tokens: 128 },
        Self { rows: 128, tokens: 192 },
        Self { rows: 128, tokens: 256 },
    ];

    /// The tiles of the int8 GEMM, narrowest first.
    const INT8: [Self; 4] = [
        Self { rows: 128, tokens: 8 },
        Self { rows: 128, tokens: 16 },
        Self { rows: 128, tokens: 32 },
        Self { rows: 128, tokens: 64 },
    ];

    /// The tokens in the widest tile of any target.
    pub const MAX_TOKENS: usize = 256;

    /// The tiles that a target's GEMM has, narrowest first.
    pub fn all(target: &Target) -> &'static [Self] {
        if target.has.wgmma { &Self::WGMMA } else { &Self::INT8 }
    }

    /// The tokens in a target's widest tile.
    pub fn widest(target: &Target) -> usize {
        Self::all(target).last().map_or(0, |tile| tile.tokens)
    }

    /// Where the last tile of so many tokens ends at the latest. The widths do not all divide the widest.
    pub fn farthest_end(tokens: usize) -> usize {
        let ends = Self::WGMMA.iter().chain(&Self::INT8).map(|tile| tokens.next_multiple_of(tile.tokens));
        ends.max().unwrap_or(tokens)
    }

    pub fn accumulators(self) -> usize {
        self.rows * self.tokens
    }

    /// The shared memory of one pipeline stage of the wgmma GEMM, which holds a K block of both operands.
    pub fn stage_bytes(self, slab_bytes: usize) -> usize {
        self.tokens * BLOCK_K * size_of::<u16>() + self.rows / STRIP * slab_bytes
    }

    /// The clocks for one K block: those of the MMAs, of dequantizing or of the loads from L2, whichever are most.
    fn k_block_clocks(self, slab_bytes: usize, target: &Target) -> usize {
        let mma = if target.has.wgmma {
            100 + self.accumulators() / 16
        } else if target.has.tensor_cores {
            1000 + self.accumulators() / 4
        } else {
            1000 + self.accumulators()
        };
        let dequantizing = 300 + 3 * self.rows + 4 * self.tokens;
        mma.max(dequantizing).max(self.stage_bytes(slab_bytes) / 48)
    }
}

/// Token counts that between them need every matmul kernel that any count up to `max_tokens` needs. Each comes
/// once, since loading lowers the whole plan for it.
pub fn token_counts_covering(max_tokens: usize) -> impl Iterator<Item = usize> {
    let counts = (1..=GEMV_MAX_TOKENS + 1)
        .chain(Tile::WGMMA.map(|tile| tile.tokens))
        .chain((128..max_tokens).step_by(128))
        .chain([max_tokens]);
    BTreeSet::from_iter(counts.filter(|&count| count <= max_tokens)).into_iter()
}

/// All that a GEMM's configuration depends on, besides the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmShape {
    pub rows: usize,
    pub k_blocks: usize,
    pub tokens: usize,
    /// The size of a slab in the matrix's largest format.
    pub slab_bytes: usize,
}

/// A GEMM's tiles, and how the blocks of its persistent grid get them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GemmConfig {
    pub tile: Tile,
    pub row_tiles: usize,
    pub token_tiles: usize,
    /// The token tiles that pass over the weights together, which are few enough for L2 to keep their activations.
    pub raster_group: usize,
    /// The tiles that one block computes alone.
    pub whole_tiles: usize,
    /// The blocks that share each remaining tile, since those tiles would fill only part of a last wave. For batch
    /// invariance it is the same at any count of tokens, and a whole tile is split too, within its block.
    pub split_k: usize,
}

impl GemmConfig {
    /// The blocks in a GEMM's persistent grid.
    pub fn blocks(target: &Target) -> usize {
        target.sm_count * if target.has.wgmma { 1 } else { 2 }
    }

    /// The splits that the workspace has room for.
    pub fn most_splits(target: &Target) -> usize {
        Self::blocks(target) * if target.is_invariant { 4 } else { 1 }
    }

    /// The configuration that a cost model finds quickest. The model's figures were measured on an H100.
    pub fn choose(shape: GemmShape, target: &Target) -> Self {
        let all = Tile::all(target);
        let fitting = all.iter().map(|tile| tile.tokens).find(|&width| width >= shape.tokens);
        // The tile is chosen for a round count of tokens, so that loading knows which kernels any step needs.
        let covering = GemmShape { tokens: fitting.unwrap_or(shape.tokens.next_multiple_of(128)), ..shape };
        let is_small = 4 * shape.rows.div_ceil(128) * covering.tokens.div_ceil(128) <= target.sm_count;
        let (widths, shape_for_tile) = match fitting {
            Some(narrow @ ..=128) => (narrow..=narrow, shape),
            // Narrower tiles give a small matrix's work to more SMs, with less split-K.
            _ if is_small => (64..=Tile::MAX_TOKENS, covering),
            _ => (Tile::widest(target).min(128)..=Tile::MAX_TOKENS, covering),
        };
        let tiles = all.iter().copied().filter(|tile| widths.contains(&tile.tokens));
        let configs = tiles.map(|tile| Self::quickest(tile, shape_for_tile, target));
        let best = configs
            .min_by_key(|config| config.clocks(shape_for_tile, target))
            .expect("each width has a tile");
        Self::quickest(best.tile, shape, target)
    }

    fn quickest(tile: Tile, shape: GemmShape, target: &Target) -> Self {
        let configs = Self::candidates(tile, shape, target).into_iter();
        configs.min_by_key(|config| config.clocks(shape, target)).expect("a tile can go without split-K")
    }

    /// A tile's configuration without split-K, and with each split-K that the last wave has blocks for.
    fn candidates(tile: Tile, shape: GemmShape, target: &Target) -> Vec<Self> {
        const RASTER_GROUP_BYTES: usize = 4 << 20;
        const MIN_K_BLOCKS: usize = 2;
        let row_tiles = shape.rows.div_ceil(tile.rows);
        let token_tiles = shape.tokens.div_ceil(tile.tokens);
        let activation_bytes = tile.tokens * shape.k_blocks * BLOCK_K * size_of::<u16>();
        let raster_group =
            (RASTER_GROUP_BYTES / activation_bytes).max(256 / tile.tokens).clamp(1, token_tiles);
        let tiles = row_tiles * token_tiles;
        let unsplit = Self { tile, row_tiles, token_tiles, raster_group, whole_tiles: tiles, split_k: 1 };

        let last_wave = tiles % Self::blocks(target);
        let blocks_per_tile = Self::blocks(target).checked_div(last_wave).unwrap_or(0);
        let max_split_k = blocks_per_tile.min(shape.k_blocks / MIN_K_BLOCKS);
        let split = |split_k| Self { whole_tiles: tiles - last_wave, split_k, ..unsplit };
        if !target.is_invariant {
            return Vec::from_iter([unsplit].into_iter().chain((2..=max_split_k).map(split)));
        }
        let split_k = Self::invariant_split_k(shape, target);
        let fits = split_k > 1 && last_wave * split_k <= Self::most_splits(target);
        Vec::from_iter([Self { split_k, ..unsplit }].into_iter().chain(fits.then(|| split(split_k))))
    }

    /// The split-K that suits decode, where the tiles alone would leave most blocks idle.
    ///
    /// With PDL, a block that waits for one of attention's few SMs fetches its weights late, and ends last. So the splits
    /// leave those SMs out where that costs at most one more K block.
    fn invariant_split_k(shape: GemmShape, target: &Target) -> usize {
        let for_sms = |sm_count| {
            let usual = Target { is_invariant: false, sm_count, ..*target };
            let decode = Self::quickest(Tile::all(target)[0], GemmShape { tokens: 1, ..shape }, &usual);
            if decode.whole_tiles == 0 { decode.split_k } else { 1 }
        };
        // One sequence's attention has a block for each KV head, of which most models have up to eight.
        let of_attention = if target.has.wgmma { 8 } else { 0 };
        let [fewer, all] =
            [target.sm_count.saturating_sub(of_attention).max(1), target.sm_count].map(for_sms);
        if shape.k_blocks.div_ceil(fewer) <= shape.k_blocks.div_ceil(all) + 1 { fewer } else { all }
    }

    /// The clocks until the last block is done.
    pub(super) fn clocks(&self, shape: GemmShape, target: &Target) -> usize {
        let k_block = self.tile.k_block_clocks(shape.slab_bytes, target);
        let epilogue = 500 + self.tile.accumulators() / 10;
        let sums = if target.is_invariant { (self.split_k - 1) * self.tile.accumulators() / 6 } else { 0 };
        let whole_waves =
            self.whole_tiles.div_ceil(Self::blocks(target)) * (shape.k_blocks * k_block + sums + epilogue);
        let reduction = 3000 + (1 + self.split_k) * self.tile.accumulators() / 10;
        let splits = (self.row_tiles * self.token_tiles - self.whole_tiles) * self.split_k;
        let split = shape.k_blocks.div_ceil(self.split_k) * k_block + reduction + epilogue;
        whole_waves + splits.div_ceil(Self::blocks(target)) * split
    }

    /// Whether half of an SM's shared memory holds all that a block reads. With PDL the block then starts beside the
    /// kernel before it, and has its weights when that kernel ends.
    pub fn is_co_resident(&self, shape: GemmShape, target: &Target) -> bool {
        let stages =
            target.shared_bytes_each(2) / (self.tile.stage_bytes(shape.slab_bytes) + STAGE_BARRIER_BYTES);
        self.tile.tokens <= 16 && self.whole_tiles == 0 && shape.k_blocks.div_ceil(self.split_k) <= stages
    }
}

#[cfg(test)]
mod tests {
    use gruffle_core::formats::SUPPORTED;
    use proptest::prelude::*;

    use super::super::slab::slab_bytes;
    use super::*;
    use crate::target::{H100, Tier};

    fn any_slab() -> impl Strategy<Value = usize> {
        prop::sample::select(SUPPORTED).prop_map(|format| slab_bytes(format).unwrap())
    }

    #[test]
    fn the_matrices_of_an_8b_model_keep_most_sms_busy() {
        for (rows, k_blocks) in [(6144, 32), (4096, 32), (28672, 32), (4096, 112)] {
            for tokens in [2, 16, 32, 64, 128, 256, 512, 4096] {
                let config =
                    GemmConfig::choose(GemmShape { rows, k_blocks, tokens, slab_bytes: 1184 }, &H100);
                let split = if config.split_k > 1 { k_blocks.div_ceil(config.split_k) } else { 0 };
                let longest = config.whole_tiles.div_ceil(132) * k_blocks + split;
                let busy = (config.row_tiles * config.token_tiles * k_blocks) as f64 / (132 * longest) as f64;
                assert!(busy > 0.7, "{busy:.2} for {config:?}");
            }
        }
    }

    #[test]
    fn a_step_of_384_tokens_is_two_tiles() {
        let config =
            GemmConfig::choose(GemmShape { rows: 4096, k_blocks: 112, tokens: 384, slab_bytes: 1184 }, &H100);
        assert_eq!([config.tile.tokens, config.token_tiles, config.split_k], [192, 2, 2]);
    }

    #[test]
    fn an_invariant_split_leaves_sms_to_attention_where_that_is_cheap() {
        let target = Target { is_invariant: true, ..H100 };
        let split_k = |(rows, k_blocks)| {
            GemmConfig::choose(GemmShape { rows, k_blocks, tokens: 1, slab_bytes: 1184 }, &target).split_k
        };
        assert_eq!([(6144, 32), (4096, 32), (28672, 32), (4096, 112)].map(split_k), [5, 7, 1, 8]);
    }

    proptest! {
        #[test]
        fn a_config_covers_its_shape_with_the_blocks_and_kernels_that_exist(
            rows in 1..600_000_usize,
            k_blocks in 1..450_usize,
            tokens in prop_oneof![2..300_usize, 2..9000_usize],
            slab_bytes in any_slab(),
            sm_count in 1..200_usize,
            small in any::<bool>(),
            is_invariant in any::<bool>(),
            tier in prop::sample::select(vec![Tier::Wgmma, Tier::Mma, Tier::Dp4a]),
        ) {
            let target = Target { is_invariant, ..Target::new(tier, sm_count) };
            let shape = GemmShape { rows: if small { rows % 5000 + 1 } else { rows }, k_blocks, tokens, slab_bytes };
            let config = GemmConfig::choose(shape, &target);
            let GemmConfig { tile, row_tiles, token_tiles, raster_group, whole_tiles, split_k } = config;
            prop_assert!((shape.rows..=shape.rows.next_multiple_of(ROW_PADDING)).contains(&(row_tiles * tile.rows)));
            prop_assert!((tokens..tokens + tile.tokens).contains(&(token_tiles * tile.tokens)));
            prop_assert!((1..=token_tiles).contains(&raster_group) && (1..=k_blocks).contains(&split_k));
            prop_assert!((row_tiles * token_tiles - whole_tiles) * split_k <= GemmConfig::most_splits(&target));
            prop_assert!(config.token_tiles * config.tile.tokens <= Tile::farthest_end(shape.tokens));
            let alone = GemmConfig::choose(GemmShape { tokens: 1, ..shape }, &target);
            prop_assert!(!is_invariant || split_k == alone.split_k);
            let blocks_per_sm = 1 + usize::from(config.is_co_resident(shape, &target));
            let two_stages = 2 * (tile.stage_bytes(slab_bytes) + STAGE_BARRIER_BYTES);
            prop_assert!(!target.has.wgmma || two_stages <= target.shared_bytes_each(blocks_per_sm));
            let compiled_for = token_counts_covering(9000).filter(|&count| count >= tokens).min().unwrap();
            let compiled = GemmConfig::choose(GemmShape { tokens: compiled_for, ..shape }, &target);
            prop_assert!(compiled.tile == tile && compiled.is_co_resident(shape, &target) == (blocks_per_sm == 2));
        }
    }
}
