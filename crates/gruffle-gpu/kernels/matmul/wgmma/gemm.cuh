// The warp-specialized mixed-input GEMM on wgmma: weights of any format times many tokens. With
// moe/scheduler.cuh it is a grouped GEMM.
//
// Maths:  acc[row][token] = weights[row] . activations[token], in f16 with f32 accumulators.
// Layout: weights/slab.cuh and common/f16_activations.cuh. The weights are operand A, because only A may come
//         from registers: they are dequantized on their way there, and never exist as f16 in memory.
// Grid:   persistent blocks take tiles of ROWS x TOKENS from the scheduler. Producer warps fill an mbarrier
//         pipeline, a K block to a stage: one loads weights by TMA, and the Loader's load activations. Each
//         consumer warp multiplies one strip by all the tile's tokens, and dequantizes its next fragments
//         while the tensor cores work on the last.
// Limit:  the card's power for wide tiles; memory bandwidth and the waits between kernels for narrow ones.
#pragma once

#include "arch/wgmma.cuh"
#include "common/ring.cuh"
#include "matmul/scheduler.cuh"
#include "matmul/wgmma/glu.cuh"
#include "matmul/wgmma/tile_loader.cuh"
#include "weights/as_f16.cuh"
#include "weights/matrix.cuh"

template <int ROWS, int TOKENS, class Epilogue, class Scheduler, template <int> class LoaderOf,
          class... Formats>
struct WgmmaGemm {
  Matrix matrix;
  F16Activations activations;
  Scheduler scheduler;
  Epilogue epilogue;

  void run() const {
    pdl_launch_dependents();
    Pipeline ring(shared_memory(), STAGES, STAGE_BYTES);
    const int warp = warp_index();
    if (warp == 0) ring.initialize(CONSUMERS * LANES, Loader::arrivals(LOADER_WARPS));
    __syncthreads();
    if (warp < CONSUMERS) {
      if constexpr (USES_SETMAXNREG) setmaxnreg_inc();
      for_each_work_tile<TOKENS>(scheduler, [&](WorkTile work) { multiply_tile(ring, work, warp); });
      pdl_wait();
    } else {
      if constexpr (USES_SETMAXNREG) setmaxnreg_dec();
      if (warp == CONSUMERS + WEIGHTS) {
        for_each_work_tile<TOKENS>(scheduler, [&](WorkTile work) { load_weights(ring, work); });
      } else if (const int own = warp - CONSUMERS - ACTIVATIONS; own < LOADER_WARPS) {
        for_each_work_tile<TOKENS>(scheduler, [&](WorkTile work) {
          Loader::template load<ACTIVATIONS, LOADER_WARPS>(ring, activations, scheduler, work, own);
        });
        Loader::drain();
      }
    }
  }

  using Loader = LoaderOf<TOKENS>;
  static constexpr int CONSUMERS = ROWS / STRIP;  // consumer warps
  static constexpr int ACTIVATION_BYTES = TOKENS * F16Activations::TOKEN_BYTES;
  // A stage holds one K block: the activations, and then a slab for each consumer warp.
  static constexpr int STAGE_BYTES =
      round_up(ACTIVATION_BYTES + CONSUMERS * greatest(Formats::Slab::BYTES...), Loader::ALIGNMENT);

 private:
  enum Producer { WEIGHTS, ACTIVATIONS };
  using Pipeline = Ring<2>;

  static constexpr int ACCS = TOKENS / 2;  // accumulators in each lane
  // A wgmma of fewer than 64 tokens is no quicker. Dense steps have narrower tiles instead.
  static constexpr int LEAST_WIDTH = Scheduler::IS_RAGGED ? 64 : TOKENS;
  static constexpr int LOADER_WARPS = least(Loader::MAX_WARPS, THREADS / LANES - CONSUMERS - 1);
  static constexpr bool USES_SETMAXNREG = THREADS == 3 * WARPGROUP;
  // The number of k-steps in a wgmma commit group. Two groups' fragments are live at once.
  static constexpr int GROUP_K_STEPS = 2;

  static constexpr int STAGES = Pipeline::stages_in(SHARED_BYTES, STAGE_BYTES);
  static_assert(STAGES >= 2);

  // Weights need no PDL wait, so their TMA loads start while the previous kernel still runs.
  __forceinline__ void load_weights(Pipeline& ring, WorkTile work) const {
    matrix.with_strip<Formats...>(work.stored_tile * CONSUMERS, [&]<class Slab>(const u8* slabs) {
      const i64 strip_bytes = matrix.k_blocks * Slab::BYTES;
      for (int k_block = work.first_k_block; k_block < work.first_k_block + work.k_blocks; ++k_block) {
        if constexpr (TOKENS <= 128) ring.throttle(CONSUMERS * Slab::BYTES);
        ring.template fill<WEIGHTS>(CONSUMERS * Slab::BYTES, [&](u8* stage, MBarrier& full) {
          const u8* from = slabs + k_block * Slab::BYTES;
#pragma unroll
          for (int strip = 0; strip < CONSUMERS; ++strip, from += strip_bytes) {
            u8* to = stage + ACTIVATION_BYTES + strip * Slab::BYTES;
            // Only wide tiles share their weights with neighbours, so narrow tiles load them as evict-first.
            TOKENS < 128 ? tma_load_evict_first(to, from, Slab::BYTES, full)
                         : tma_load(to, from, Slab::BYTES, full);
          }
        });
      }
    });
  }

  __forceinline__ void multiply_tile(Pipeline& ring, WorkTile work, int warp) const {
    const int row = warp * STRIP + 2 * fragment_row();
    const float2 row_scales = matrix.scales(work.weight_tile * ROWS + row);
    pdl_wait();
    // Each format has its own `acc`: where two main loops merge, the assembler serialises their wgmmas.
    matrix.with_strip<Formats...>(work.weight_tile * CONSUMERS, [&]<class Slab>(const u8*) {
      float acc[ACCS];
#pragma unroll 1
      for (int k_block = 0; k_block < work.k_blocks; ++k_block) {
        const Pipeline::ConsumerStage stage = ring.wait_full();
        const AsF16<Slab> slab(stage.bytes() + ACTIVATION_BYTES + warp * Slab::BYTES);
        const auto b = Loader::operand(stage.bytes());
        work.with_width<LEAST_WIDTH, TOKENS>(
            [&]<int WIDTH>() { multiply_slab<WIDTH>(acc, slab, b, k_block > 0); });
        stage.release();
      }
      pin(acc);
      if (scheduler.template reduce_split_k<CONSUMERS>(work, warp, acc)) {
        run_epilogue<TOKENS>(epilogue, acc, row_scales, matrix.biases(work.weight_tile * ROWS + row),
                             activations.scales, work.row_tile * ROWS + row, work.first_token,
                             work.end_token);
      }
      // Unless it knows that the lanes reconverge, the compiler keeps the ring out of uniform registers.
      sync_warp();
    });
  }

  // Multiplies one K block. The last wait is for all commit groups, or the assembler would serialise the
  // wgmmas. The other warpgroups keep the tensor cores busy meanwhile.
  template <int WIDTH>
  static __forceinline__ void multiply_slab(float* acc, const auto& slab, auto b, bool accumulate) {
#pragma unroll
    for (int first = 0; first < F16_K_STEPS; first += GROUP_K_STEPS) {
      Fragment a[GROUP_K_STEPS];
#pragma unroll
      for (int i = 0; i < GROUP_K_STEPS; ++i) a[i] = slab.fragment(first + i);
      pin(a);
      wgmma_fence();
#pragma unroll
      for (int k_step = first; k_step < first + GROUP_K_STEPS; ++k_step) {
        wgmma<WIDTH>(acc, a[k_step - first], b(k_step), accumulate || k_step > 0);
      }
      wgmma_commit();
      first + GROUP_K_STEPS < F16_K_STEPS ? wgmma_wait<1>() : wgmma_wait<0>();
    }
  }
};
