// The loader with which a grouped GEMM on wgmma gathers its own activations, so that their sorted copy never exists.
// matmul/wgmma/tile_loader.cuh describes the interface.
//
// Layout: activations by token in: see common/f16_activations.cuh. A stage is [half of the K block] [token] [128 bytes],
//         with wgmma's 128-byte swizzle. Eight lanes thus copy one line of L2 to all banks, by cp.async.
#pragma once

#include "arch/wgmma.cuh"
#include "common/f16_activations.cuh"
#include "common/ring.cuh"
#include "moe/scheduler.cuh"
#include "tier.cuh"

template <int TOKENS>
struct GatherLoader {
  static constexpr int MAX_WARPS = 3, ALIGNMENT = SWIZZLE_ALIGNMENT;

  static constexpr int arrivals(int warps) { return warps * LANES; }

  // The warps take the tile's tokens by eights, round-robin.
  template <int PRODUCER, int WARPS>
  static __forceinline__ void load(Ring<2>& ring, const F16Activations& activations,
                                   const MoeTileScheduler& scheduler, WorkTile work, int warp) {
    constexpr int COPIES = 2 * ceil_div(TOKENS, WARPS * CORE_MATRIX);  // each is of four tokens
    const int tokens = work.end_token - work.first_token;
    const int piece = lane_index() % CORE_MATRIX, line = lane_index() / CORE_MATRIX;
    const auto first_of = [&](int copy) { return (copy / 2 * WARPS + warp) * CORE_MATRIX + copy % 2 * 4; };
    // A token's eight lanes hold the sources of eight copies. Tokens past the tile's end repeat its last.
    u32 sources[ceil_div(COPIES, CORE_MATRIX)];
#pragma unroll
    for (int i = 0; i * CORE_MATRIX < COPIES; ++i)
      sources[i] =
          scheduler.sources[work.first_token + min(first_of(i * CORE_MATRIX + piece) + line, tokens - 1)];

    const u8* k_block = activations.bytes + 16 * piece;
#pragma unroll 1
    for (int left = work.k_blocks; left > 0; --left, k_block += activations.k_block_bytes) {
      const Ring<2>::ProducerStage stage = ring.acquire();
      const auto place = [&](int token) {
        return shared_address(stage.bytes) + token * SWIZZLE_BYTES + 16 * (piece ^ token % CORE_MATRIX);
      };
      // Unless it is pinned, the compiler keeps each copy's place in a register.
      u32 places[] = {place(first_of(0) + line), place(first_of(1) + line)};
      pin(places);
#pragma unroll
      for (int copy = 0; copy < COPIES && first_of(copy & ~1) < tokens; ++copy) {
        const u32 source = shuffle<CORE_MATRIX>(sources[copy / CORE_MATRIX], copy % CORE_MATRIX);
        const u8* from = k_block + u64(source) * F16Activations::TOKEN_BYTES;
        u8* to = shared_pointer<u8>(places[copy % 2] + copy / 2 * WARPS * ALIGNMENT);
        cp_async(to, from);
        cp_async(to + HALF_BYTES, from + SWIZZLE_BYTES);
      }
      stage.full[PRODUCER].arrive_after_copies();
    }
  }

  static void drain() {
    cp_async_commit();
    cp_async_wait<0>();
  }

  static auto operand(const u8* stage) {
    // Unlike TMA, cp.async does not write through the async proxy.
    fence_proxy_async();
    constexpr int K_STEP_BYTES = MMA_K * sizeof(half), HALF_K_STEPS = SWIZZLE_BYTES / K_STEP_BYTES;
    return [first = SmemDescriptor::swizzled(stage)](int k_step) {
      return first + (k_step / HALF_K_STEPS * HALF_BYTES + k_step % HALF_K_STEPS * K_STEP_BYTES);
    };
  }

 private:
  static constexpr int HALF_BYTES = TOKENS * SWIZZLE_BYTES;
};
