// The persistent tile scheduler of the dense GEMMs, with L2 rasterization and split-K of the last wave.
//
// The first `whole_tiles` tiles go round-robin to the blocks. The others would fill only part of a last wave
// (wave quantization), so `split_k` blocks share the K blocks of each. They write their partial accumulators
// to global memory, and the last to finish adds them up in K order, which makes the result deterministic.
// Under batch invariance those splits may take several waves.
#pragma once

#include "arch/sync.cuh"

// One work item of a block: a range of K blocks in one output tile.
struct WorkTile {
  int weight_tile;             // the tile's index among the resident matrix's scales and biases
  int stored_tile;             // its index among the slabs, which differs in a cache of experts
  int row_tile;                // its index in the output
  int first_token, end_token;  // the end may lie beyond the tile
  int first_k_block, k_blocks;
  int split;  // its index among all splits of all tiles, or -1 for a whole tile

  // Calls `use<WIDTH>()` with the least width from LEAST to MOST, in steps of 32, that holds the tile's tokens.
  template <int LEAST, int MOST>
  __forceinline__ void with_width(auto use) const {
    if constexpr (LEAST < MOST) {
      if (end_token - first_token > LEAST) return with_width<LEAST + 32, MOST>(use);
    }
    use.template operator()<least(LEAST, MOST)>();
  }
};

struct TileScheduler {
  float4* partials;  // the split-K workspace: a tile of accumulators for each split
  u32* arrivals;     // the split-K counters: a zero for each warp of each split tile
  int row_tiles, token_tiles;
  // The number of token tiles that pass over the weights together. They are few enough to stay in L2.
  int raster_group;
  int whole_tiles, split_k;
  int k_blocks;
  i64 tokens;

  // Whether many tiles are only partly full, so that it pays to compile narrower main loops.
  static constexpr bool IS_RAGGED = false;

  // Returns the number of this block's work items.
  int work_count() const {
    return own_share(whole_tiles) + own_share((row_tiles * token_tiles - whole_tiles) * split_k);
  }

  template <int TOKENS>
  WorkTile work(int index) const {
    const int split_wave = index - own_share(whole_tiles);
    const bool is_split = split_wave >= 0;
    const u32 item = (is_split ? split_wave : index) * gridDim.x + blockIdx.x;
    const u32 tile = is_split ? whole_tiles + item / split_k : item;
    const u32 group_start = tile / (raster_group * row_tiles) * raster_group;
    const u32 in_group = tile - group_start * row_tiles;
    const u32 group_width = min(raster_group, token_tiles - int(group_start));
    const int row_tile = in_group / group_width,
              first_token = (group_start + in_group % group_width) * TOKENS;
    WorkTile work{row_tile,    row_tile, row_tile, first_token,
                  int(tokens), 0,        k_blocks, is_split ? int(item) : -1};
    if (is_split) take_split(work, item % split_k);
    return work;
  }

  // The split-K reduction. It returns true if this warp now has the tile's full accumulators and must run the
  // epilogue, and false if a warp of another block will.
  template <int WARPS, int N>
  __forceinline__ bool reduce_split_k(const WorkTile& work, int warp, float (&acc)[N]) const {
    if (work.split < 0) return true;
    const int tile = u32(work.split) / split_k, first_split = tile * split_k;
    store(partials_of<WARPS, N>(work.split, warp), acc);
    if (!is_last_warp(arrivals + tile * WARPS + warp, split_k)) return false;

    // Narrow tiles are bound by latency and have registers to spare, so they load several splits at once.
    constexpr int BATCH = greatest(1, 32 / N);
    // Two splits have the same sum in either order, so a warp need not read its own accumulators back.
    const bool keeps_own = BATCH == 1 && split_k == 2;
#pragma unroll
    for (int i = 0; i < N; ++i) acc[i] = keeps_own ? acc[i] : 0;
#pragma unroll 1
    for (int first = 0; first < split_k; first += BATCH) {
      if (keeps_own && first_split + first == work.split) continue;
#pragma unroll
      for (int split = first; split < first + BATCH; ++split) {
        const float4* partial = partials_of<WARPS, N>(first_split + min(split, split_k - 1), warp);
#pragma unroll
        for (int i = 0; i < N; i += 4) {
          const float4 x = __ldcg(partial + i / 4 * LANES);
          if (split == first || split < split_k) add(acc + i, x);
        }
      }
    }
    return true;
  }

 protected:
  // How many of so many items this block gets, round-robin.
  static int own_share(int items) { return (items + gridDim.x - 1 - blockIdx.x) / gridDim.x; }

  void take_split(WorkTile& work, u32 split) const {
    work.first_k_block = k_blocks * split / split_k;
    work.k_blocks = k_blocks * (split + 1) / split_k - work.first_k_block;
  }

  // Returns where a lane keeps its first four accumulators of a split. Each further four lie a warp's worth on.
  template <int WARPS, int N>
  float4* partials_of(int split, int warp) const {
    return partials + i64(split * WARPS + warp) * (N / 4 * LANES) + lane_index();
  }

  template <int N>
  static __forceinline__ void store(float4* to, const float (&acc)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 4)
      __stcg(to + i / 4 * LANES, float4{acc[i], acc[i + 1], acc[i + 2], acc[i + 3]});
  }

  static __forceinline__ void add(float* acc, float4 x) {
    acc[0] += x.x;
    acc[1] += x.y;
    acc[2] += x.z;
    acc[3] += x.w;
  }
};

template <int TOKENS>
__forceinline__ void for_each_work_tile(const auto& scheduler, auto use) {
  for (int i = 0, count = scheduler.work_count(); i < count; ++i) use(scheduler.template work<TOKENS>(i));
}
