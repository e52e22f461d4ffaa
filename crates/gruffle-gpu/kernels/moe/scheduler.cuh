// The tile scheduler of the MoE grouped GEMM, whose weight matrix stacks all experts one below another.
//
// Each tile of sorted tokens meets each tile of its expert's rows, and the persistent blocks take these work
// tiles round-robin. An expert without assignments has no tile, so its weights are never read.
#pragma once

#include "matmul/scheduler.cuh"

// A tile of one expert's tokens, which are rows of the sorted activations.
struct alignas(16) ExpertTile {
  int expert, slot;  // see moe/slots.cuh
  int first_token, end_token;
};

struct MoeTileScheduler {
  const ExpertTile* tiles;
  const int* tile_count;
  const int* sources;  // each sorted row's row in the activations before they are sorted
  int row_tiles;       // the row tiles of one expert
  int k_blocks;

  static constexpr bool IS_RAGGED = true;

  // Counts this block's work tiles. They depend on the routing, so PDL cannot prefetch even the weights.
  int work_count() const {
    pdl_wait();
    return (*tile_count * row_tiles + gridDim.x - 1 - blockIdx.x) / gridDim.x;
  }

  template <int TOKENS>
  WorkTile work(int index) const {
    const u32 work_index = index * gridDim.x + blockIdx.x;
    const int row_tile = work_index % row_tiles;
    const int token_tile = work_index / row_tiles;
    const ExpertTile tile = tiles[token_tile];
    return {.weight_tile = tile.expert * row_tiles + row_tile,
            .stored_tile = tile.slot * row_tiles + row_tile,
            .row_tile = row_tile,
            .first_token = tile.first_token,
            .end_token = tile.end_token,
            .k_blocks = k_blocks};
  }

  // The grouped GEMM never uses split-K, so a tile's accumulators are always complete.
  template <int WARPS>
  bool reduce_split_k(const WorkTile&, int, auto&) const {
    return true;
  }
};
