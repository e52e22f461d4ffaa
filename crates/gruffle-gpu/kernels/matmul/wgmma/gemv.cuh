// The GEMV of the wgmma tier: weights of any format times one token, with a fused RMS norm. It loads by TMA
// and multiplies with mma.sync.
//
// Maths:  acc[row] = weights[row] . x, in f16 with f32 accumulators. Each K block of x has its own
//         power-of-two scale.
// Layout: weights/slab.cuh. A block's strips are contiguous in memory.
// Grid:   one producer warp streams the block's strips through an mbarrier pipeline, and by PDL starts before
//         the kernel that makes x has ended. A stage has a slab for each consumer warp, which is split-K
//         across warps. A warp thus always meets the same K blocks of x. It converts those itself, and waits
//         for no other warp until the reduction that ends each round of GEMV_ROUND_STRIPS strips.
// Limit:  memory bandwidth. Where it can, a block takes only half an SM, so that the next kernel's block can
//         start beside it and fill its own pipeline.
#pragma once

#include "common/reduce.cuh"
#include "common/ring.cuh"
#include "common/scaling.cuh"
#include "matmul/prologue.cuh"
#include "matmul/wgmma/glu.cuh"
#include "tier.cuh"
#include "weights/as_f16.cuh"
#include "weights/matrix.cuh"

template <bool NORM, class Epilogue, class... Formats>
struct WgmmaGemv {
  Matrix matrix;
  NormPrologue prologue;
  int strips;
  int stages;
  Epilogue epilogue;

  void run() const {
    pdl_launch_dependents();
    Ring<> ring(reinterpret_cast<u8*>(x_blocks() + matrix.k_blocks), stages, STAGE_BYTES);
    const int warp = warp_index();
    const int first = i64(strips) * blockIdx.x / gridDim.x;
    const int end = i64(strips) * (blockIdx.x + 1) / gridDim.x;
    if (warp == CONSUMERS) ring.initialize(CONSUMERS * LANES);
    __syncthreads();
    if (warp < CONSUMERS) {
      multiply_strips(ring, warp, first, end);
    } else {
      load_strips(ring, first, end);
    }
  }

  static constexpr int CONSUMERS = THREADS / LANES - 1;  // consumer warps
  static constexpr int STAGE_BYTES = CONSUMERS * greatest(Formats::Slab::BYTES...);

  // The warps' split-K partial sums. Shared memory holds these, then the K blocks of x, then the ring.
  struct SplitKPartials {
    float2 partials[CONSUMERS][GEMV_ROUND_STRIPS * CORE_MATRIX];
    float squares[LANES];  // each warp's part of x's sum of squares
  };

  // One K block of x, as B fragments of f16.
  struct alignas(16) XBlock {
    Words<4> values[2][2][4];  // [which of a lane's two loads] [which half of the k-steps] [t]
    float scale;
  };

 private:
  static SplitKPartials& shared_sums() { return *reinterpret_cast<SplitKPartials*>(shared_memory()); }
  static XBlock* x_blocks() { return reinterpret_cast<XBlock*>(shared_memory() + sizeof(SplitKPartials)); }

  __forceinline__ void load_strips(Ring<>& ring, int first, int end) const {
    for (int strip = first; strip < end; ++strip) {
      matrix.with_strip<Formats...>(strip, [&]<class Slab>(const u8* slabs) {
        for (int k_block = 0; k_block < matrix.k_blocks; k_block += CONSUMERS) {
          const int bytes = min(CONSUMERS, matrix.k_blocks - k_block) * Slab::BYTES;
          ring.throttle(CONSUMERS * Slab::BYTES);
          ring.fill(bytes, [&](u8* stage, MBarrier& full) {
            tma_load_evict_first(stage, slabs + k_block * Slab::BYTES, bytes, full);
          });
        }
      });
    }
  }

  __forceinline__ void multiply_strips(Ring<>& ring, int warp, int first, int end) const {
    SplitKPartials& shared = shared_sums();
    convert_x(warp);
    for (int round = first; round < end; round += GEMV_ROUND_STRIPS) {
      // One thread runs the epilogue of each pair of rows. Its loads start here, to overlap with the round.
      const int round_end = min(round + GEMV_ROUND_STRIPS, end);
      const bool runs_epilogue = threadIdx.x < (round_end - round) * CORE_MATRIX;
      const int row = round * STRIP + (runs_epilogue ? 2 * threadIdx.x : 0);
      const float2 row_scales = matrix.scales(row);
      const auto store = epilogue.for_gemv(row);

      for (int strip = round; strip < round_end; ++strip) {
        float2 acc;
        matrix.with_strip<Formats...>(strip,
                                      [&]<class Slab>(const u8*) { acc = multiply_strip<Slab>(ring, warp); });
        // The previous round's partial sums must be read before they are overwritten.
        if (strip == round && round > first) sync_threads(1, CONSUMERS * LANES);
        if (quad_lane() == 0) shared.partials[warp][(strip - round) * CORE_MATRIX + fragment_row()] = acc;
      }
      sync_threads(1, CONSUMERS * LANES);

      if (runs_epilogue) {
        float2 acc = {};
        float squares = 0;
#pragma unroll
        for (int w = 0; w < CONSUMERS; ++w) {
          acc.x += shared.partials[w][threadIdx.x].x;
          acc.y += shared.partials[w][threadIdx.x].y;
          if (NORM) squares += shared.squares[w];
        }
        const float factor = NORM ? prologue.norm_factor(squares) : 1.0f;
        store({acc.x * row_scales.x * factor, acc.y * row_scales.y * factor});
      }
    }
  }

  // Converts this warp's K blocks of x to f16. It loads several at once, because each round trip to L2 delays
  // the whole step.
  __forceinline__ void convert_x(int warp) const {
    constexpr int BATCH = (NORM ? 32 : 112) / CONSUMERS;
    const int lane = lane_index();
    float squares = 0;
    for (int batch = warp; batch == warp || batch < matrix.k_blocks; batch += BATCH * CONSUMERS) {
      const auto column = [&](int i) { return (batch + i * CONSUMERS) * BLOCK_K + 4 * lane; };
      float4 norm_weights[BATCH], x[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH && NORM; ++i) norm_weights[i] = prologue.norm_weights_at(column(i));
      pdl_wait();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) x[i] = prologue.values(0, column(i));
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (NORM) {
          squares += sum_of_squares(x[i]);
          x[i] = x[i] * norm_weights[i];
        }
        const Scaling scaling = Scaling::to_fit(__uint_as_float(warp_max(__float_as_uint(absmax(x[i])))));
        if (batch + i * CONSUMERS >= matrix.k_blocks) continue;
        XBlock& x_block = x_blocks()[batch + i * CONSUMERS];
        const int t = lane / F16_K_STEPS, k_step = lane % F16_K_STEPS;
        reinterpret_cast<Words<2>*>(&x_block.values[k_step / 2 % 2][k_step / 4][t])[k_step % 2] = {
            half2::round(x[i].x * scaling.apply, x[i].y * scaling.apply).bits,
            half2::round(x[i].z * scaling.apply, x[i].w * scaling.apply).bits};
        if (lane == 0) x_block.scale = scaling.undo;
      }
    }
    if (NORM) {
      squares = reduce_lanes(squares, Plus{});
      if (lane == 0) shared_sums().squares[warp] = squares;
    }
    sync_warp();
  }

  // An MMA has eight columns of B, and there is only one token. The even columns get the first half of a K
  // block's k-steps and the odd columns the second, which halves the loads of x.
  template <class Slab>
  __forceinline__ float2 multiply_strip(Ring<>& ring, int warp) const {
    float2 acc = {};
#pragma unroll 1
    for (int first = 0; first < matrix.k_blocks; first += CONSUMERS) {
      const Ring<>::ConsumerStage stage = ring.wait_full();
      if (first + warp < matrix.k_blocks) {
        const XBlock& x_block = x_blocks()[first + warp];
        const Words<4> x[2] = {x_block.values[0][fragment_row() % 2][quad_lane()],
                               x_block.values[1][fragment_row() % 2][quad_lane()]};
        const AsF16<Slab> slab(stage.bytes() + warp * Slab::BYTES);
        float half_acc[2][4] = {};
#pragma unroll
        for (int i = 0; i < F16_K_STEPS; ++i) {
          const int k_half = i % 2, k_step = i / 2;
          const u32* b = x[k_step / 2].at + k_step % 2 * 2;
          mma(half_acc[k_half], slab.fragment(4 * k_half + k_step), {b[0], b[1]});
        }
        acc.x += (half_acc[0][0] + half_acc[1][1]) * x_block.scale;
        acc.y += (half_acc[0][2] + half_acc[1][3]) * x_block.scale;
      }
      stage.release();
    }
    return acc;
  }
};
