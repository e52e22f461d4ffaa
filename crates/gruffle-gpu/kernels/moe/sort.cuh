// Routes a step's tokens and sorts their assignments (token-expert pairs) by expert, for the grouped GEMM.
//
// Maths:  a counting sort, which the RowScatter of matmul/prologue.cuh completes. Atomics decide the order among an
//         expert's tokens. That changes no result, because a token's output does not depend on its neighbours.
// Layout: assignment a is rank a % top_k of token a / top_k. Each expert's sorted rows are padded to a multiple of
//         `padding`, and cut into the fewest tiles, of nearly equal widths.
// Grid:   a warp for each token. The last block to finish lists the tiles.
// Limit:  latency.
#pragma once

#include "moe/route.cuh"
#include "moe/scheduler.cuh"
#include "moe/slots.cuh"

template <int EXPERTS, class Router>
struct SortByExpert {
  Route<Router> route;
  ExpertSlots slots;
  int2* places;      // gets each assignment's expert, and its index among that expert's assignments
  int* expert_rows;  // gets each expert's first sorted row
  ExpertTile* tiles;
  int* tile_count;
  u32* counters;  // zeros, COUNTER_STRIDE apart: one for each expert, and one for the blocks
  int tile_tokens;
  int padding;  // a power of two

  void run() const {
    route.run([&](int assignment, int expert) {
      places[assignment] = {expert, int(atomicAdd(counter(expert), 1))};
    });
    __syncthreads();
    if (warp_index() == 0 && is_last_warp(counter(EXPERTS), gridDim.x)) list_tiles();
  }

 private:
  static constexpr int PER_LANE = ceil_div(EXPERTS, LANES);

  u32* counter(int index) const { return counters + index * COUNTER_STRIDE; }
  int padded(int rows) const { return (rows + padding - 1) & -padding; }

  // Each lane takes consecutive experts. Prefix sums give them their first rows and their first tiles.
  __forceinline__ void list_tiles() const {
    const int first_expert = lane_index() * PER_LANE;
    u32 counts[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      counts[i] = first_expert + i < EXPERTS ? *counter(first_expert + i) : 0;
    const auto tiles_for = [&](u32 count) { return (count + tile_tokens - 1) / tile_tokens; };
    int own_rows = 0, own_tiles = 0;
#pragma unroll
    for (u32 count : counts) {
      own_rows += padded(count);
      own_tiles += tiles_for(count);
    }
    int row = sum_of_earlier_lanes(own_rows), tile = sum_of_earlier_lanes(own_tiles);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const u32 count = counts[i];
      if (count == 0) continue;
      *counter(first_expert + i) = 0;
      expert_rows[first_expert + i] = row;
      const int slot = slots.of(first_expert + i);
      const int end = row + count,
                width = count <= tile_tokens ? count : padded((count - 1) / tiles_for(count) + 1);
#pragma unroll 1
      for (int first = row; first < end; first += width)
        tiles[tile++] = {first_expert + i, slot, first, min(first + width, end)};
      row += padded(count);
    }
    if (lane_index() == LANES - 1) *tile_count = tile;
  }
};
