// Copies each token's activations to the sorted rows of its assignments, where the grouped GEMM reads them. The
// wgmma tier has moe/gather_loader.cuh instead.
//
// Layout: both sides are [K block] [8 tokens], and then CORES core matrices and FLOATS rows of 8 floats: see
//         common/f16_activations.cuh and matmul/int8/activations.cuh.
// Grid:   a block for each 8 rows of each tile. A token's part of a core matrix is only half a sector, so this
//         gathers from L2 and writes whole lines. A scatter takes several times as long.
// Limit:  memory bandwidth.
#pragma once

#include "common/f16_activations.cuh"
#include "moe/scheduler.cuh"

template <int CORES, int FLOATS>
struct GatherByExpert {
  F16Activations from, to;
  MoeTileScheduler sorted;
  i64 tile_eights;

  struct Eight {
    Words<4> cores[CORES * CORE_MATRIX];
  };
  static constexpr int EIGHT_BYTES = sizeof(Eight) + FLOATS * CORE_MATRIX * sizeof(float);

  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    const u32 index_of_tile = blockIdx.x / u32(tile_eights);
    if (index_of_tile >= *sorted.tile_count) return;
    const ExpertTile tile = sorted.tiles[index_of_tile];
    const int first = tile.first_token + blockIdx.x % u32(tile_eights) * CORE_MATRIX;
    if (first >= tile.end_token) return;
    const int in_eight = threadIdx.x % CORE_MATRIX;
    const int source = sorted.sources[min(first + in_eight, tile.end_token - 1)];
    const u8* reads = from.bytes + i64(source / CORE_MATRIX) * EIGHT_BYTES;
    u8* writes = to.bytes + i64(first / CORE_MATRIX) * EIGHT_BYTES;
    const int index = threadIdx.x - in_eight + source % CORE_MATRIX;
    if (threadIdx.x < CORES * CORE_MATRIX) copy<Words<4>>(reads, writes, index);
    if (int(threadIdx.x) < FLOATS * CORE_MATRIX)
      copy<float>(reads + sizeof(Eight), writes + sizeof(Eight), index);
  }

 private:
  // Copies one item of each K block. The compiler moves no load across a store, so the loads are batched.
  template <class T>
  __forceinline__ void copy(const u8* reads, u8* writes, int index) const {
    constexpr int BATCH = 8;
    const int k_blocks = sorted.k_blocks;
#pragma unroll 1
    for (int first = 0; first < k_blocks; first += BATCH) {
      T items[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        items[i] = item<T>(reads + min(first + i, k_blocks - 1) * from.k_block_bytes, index);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (first + i < k_blocks) item<T>(writes + (first + i) * to.k_block_bytes, threadIdx.x) = items[i];
      }
    }
  }
};
