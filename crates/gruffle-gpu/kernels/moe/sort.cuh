// Sorts a step's assignments (token-expert pairs) by expert: the grouped GEMM's permutation and tile list.
//
// Maths:  a counting sort. Atomics decide the order among an expert's tokens, which changes no result,
//         because a token's output does not depend on its neighbours.
// Layout: assignment a is rank a % top_k of token a / top_k. Each expert's rows are padded to a multiple of
//         `padding`, and cut into tiles.
// Grid:   one block, with a thread for each expert.
// Limit:  latency, and for a long prefill the atomics of one SM.
#pragma once

#include "arch/sync.cuh"
#include "moe/scheduler.cuh"

struct SortedAssignments {
  int* sorted_rows;  // each assignment's sorted row
  ExpertTile* tiles;
  int* tile_count;
};

struct SortByExpert {
  SortedAssignments sorted;
  const float* routes;
  int assignments, top_k;
  int experts;
  int tile_tokens;
  i64 padding;  // a power of two

  void run() const {
    __shared__ int counts[THREADS], tile_counts[THREADS], next_row[THREADS];
    pdl_launch_dependents();
    const int expert = threadIdx.x;
    counts[expert] = 0;
    __syncthreads();
    pdl_wait();
    for_each_assignment([&](int, int its_expert) { atomicAdd(counts + its_expert, 1); });
    __syncthreads();
    tile_counts[expert] = ceil_div(counts[expert], tile_tokens);
    __syncthreads();

    // An exclusive prefix sum of the padded counts gives each expert its first row and its first tile.
    if (expert < experts) {
      int start = 0, tile = 0;
#pragma unroll 8
      for (int before = 0; before < expert; ++before) {
        start += (counts[before] + int(padding) - 1) & -int(padding);
        tile += tile_counts[before];
      }
      const int end = start + counts[expert];
      for (int first = start; first < end; first += tile_tokens) sorted.tiles[tile++] = {expert, first, end};
      if (expert == experts - 1) *sorted.tile_count = tile;
      next_row[expert] = start;
    }
    __syncthreads();
    for_each_assignment([&](int assignment, int its_expert) {
      sorted.sorted_rows[assignment] = atomicAdd(next_row + its_expert, 1);
    });
  }

 private:
  // Calls `visit(assignment, expert)`. The loads are batched so that their latencies overlap.
  __forceinline__ void for_each_assignment(auto visit) const {
    constexpr int LOAD_BATCH = 8;
    for (int first = threadIdx.x; first < assignments; first += LOAD_BATCH * THREADS) {
      float loaded[LOAD_BATCH];
#pragma unroll
      for (int i = 0; i < LOAD_BATCH; ++i) {
        const u32 assignment = min(first + i * THREADS, assignments - 1);
        loaded[i] = routes[i64(assignment) + assignment / top_k * top_k];
      }
#pragma unroll
      for (int i = 0; i < LOAD_BATCH; ++i) {
        if (first + i * THREADS < assignments) visit(first + i * THREADS, int(loaded[i]));
      }
    }
  }
};
