// The usual way in which activations reach the stages of matmul/wgmma/gemm.cuh: one TMA copy for each K block.
//
// A loader has these members:
//   MAX_WARPS, arrivals(warps)   The most producer warps that it can use, and their arrivals at a "full" barrier.
//   ALIGNMENT                    What a stage's address must be a multiple of.
//   load<PRODUCER, WARPS>(...)   Fills a work tile's stages. Each of its warps calls this.
//   drain()                      Waits for any copies that must not outlive their warp.
//   operand(stage)               Returns the function from a k-step to its descriptor, once the stage is full.
#pragma once

#include "arch/wgmma.cuh"
#include "common/f16_activations.cuh"
#include "common/ring.cuh"
#include "matmul/scheduler.cuh"

template <int TOKENS>
struct TileLoader {
  static constexpr int MAX_WARPS = 1, ALIGNMENT = CORE_MATRIX_BYTES;

  static constexpr int arrivals(int) { return 1; }

  template <int PRODUCER, int>
  static __forceinline__ void load(Ring<2>& ring, const F16Activations& activations, const auto&,
                                   WorkTile work, int) {
    // A partial tile leaves stale bytes in the stage, which reach only the accumulators of absent tokens.
    const int bytes =
        min(TOKENS, round_up(work.end_token - work.first_token, CORE_MATRIX)) * F16Activations::TOKEN_BYTES;
    const u8* from = activations.at<u8>(work.first_token, work.first_k_block * BLOCK_K);
    pdl_wait();
    for (int k_block = 0; k_block < work.k_blocks; ++k_block, from += activations.k_block_bytes)
      ring.fill<PRODUCER>(bytes, [&](u8* stage, MBarrier& full) { tma_load(stage, from, bytes, full); });
  }

  static void drain() {}

  static auto operand(const u8* stage) {
    const SmemDescriptor first(stage, CORE_MATRIX_BYTES, CORE_MATRIX * F16Activations::TOKEN_BYTES);
    return [=](int k_step) { return first + 2 * CORE_MATRIX_BYTES * k_step; };
  }
};
