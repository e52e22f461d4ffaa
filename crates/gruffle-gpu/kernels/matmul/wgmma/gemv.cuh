// The GEMV of the wgmma tier: weights of any format times one token, or a few. It loads by TMA and multiplies
// with mma.sync. matmul/gemv.cuh describes its batches, and how it meets experts.
//
// Maths:  acc[row] = weights[row] . x, in f16 with f32 accumulators. Each K block of x has its own
//         power-of-two scale.
// Layout: weights/slab.cuh. A block's strips are contiguous in memory, within each segment.
// Grid:   one producer warp streams the block's strips through an mbarrier pipeline, and by PDL starts before
//         the kernel that makes x has ended. A stage has a slab for each consumer warp, which is split-K
//         across warps. A warp thus always meets the same K blocks of x. It converts those itself, and waits
//         for no other warp until the reduction that ends each round. With packed tokens, the warps
//         share out the tokens to convert, and wait for each other once more.
// Limit:  memory bandwidth. Where it can, a block takes only half an SM, so that the next kernel's block can
//         start beside it and fill its own pipeline.
#pragma once

#include "common/ring.cuh"
#include "common/scaling.cuh"
#include "matmul/gemv.cuh"
#include "matmul/wgmma/glu.cuh"
#include "tier.cuh"
#include "weights/as_f16.cuh"

template <int CONSUMERS, class Selector, class Prologue, class Epilogue, class... Formats>
struct WgmmaGemv {
  Matrix matrix;
  Selector selector;
  Prologue prologue;
  Epilogue epilogue;
  i64 stages;

  __forceinline__ void run(u32 block = blockIdx.x) const {
    selector.start();
    Ring<> ring(reinterpret_cast<u8*>(x_blocks() + steps() * CONSUMERS * TOKENS), stages, STAGE_BYTES);
    const int warp = warp_index();
    const GemvWork work = selector.grid.work(block);
    if (selector.grid.is_spare(block) || work.first_strip == work.end_strip) return pdl_wait();
    if (warp == CONSUMERS) ring.initialize(CONSUMERS * LANES);
    __syncthreads();
    if (warp < CONSUMERS) {
      if (warp < ROW_WARPS * Selector::SEGMENTS * TOKENS) convert_x(work, warp);
      if (TOKENS > 1) sync_threads(CONSUMED, Consumers::COUNT);
      if (Selector::IS_ROUTED) sync_threads(ROUTED, (CONSUMERS + 1) * LANES);
      multiply_strips(ring, work, warp);
    } else if (warp == CONSUMERS) {
      if constexpr (Selector::IS_ROUTED) {
        selector.select(work, Shared::get().experts);
        sync_warp();
        arrive_threads(ROUTED, (CONSUMERS + 1) * LANES);
      }
      load_strips(ring, work);
    }
  }

  static constexpr int STAGE_BYTES = CONSUMERS * greatest(Formats::Slab::BYTES...);

  static constexpr int TOKENS = Selector::TOKENS;
  // Packed tokens have rounds of half the strips, so that their partial sums leave room for the pipeline.
  static constexpr int PARTIALS = CONSUMERS * GEMV_ROUND_STRIPS * CORE_MATRIX * ceil_div(TOKENS, 2);
  using Round = GemvRound<Selector, PARTIALS, CONSUMERS, CONSUMERS * LANES>;

  // Shared memory holds this, then the K blocks of x, and then the ring.
  struct Shared : Round::Shared {
    float squares[GEMV_MAX_WARPS];        // each warp's part of x's sum of squares
    Sums<5> source_sums[GEMV_MAX_WARPS];  // each warp's part of what a source adds up

    static Shared& get() { return *reinterpret_cast<Shared*>(shared_memory()); }
  };

  // One K block of x, as B fragments of f16.
  struct alignas(16) XBlock {
    Words<4> values[2][2][4];  // [which of a lane's two loads] [which half of the k-steps] [t]
    float scale;
  };

 private:
  enum Barrier { CONSUMED = 1, ROUTED };

  static constexpr int SPLITS = CONSUMERS / Selector::SEGMENTS;  // the warps of each segment
  static_assert(SPLITS * Selector::SEGMENTS == CONSUMERS);
  static constexpr int ROW_WARPS = SPLITS / TOKENS;  // the warps that convert each row of x

  // The consumer warps, which read a row of x between them.
  struct Consumers {
    static constexpr int COUNT = CONSUMERS * LANES;

    template <class T>
    static T sum(T value) {
      T* sums = reinterpret_cast<T*>(Shared::get().source_sums);
      value = reduce_lanes(value, Plus{});
      if (lane_index() == 0) sums[threadIdx.x / LANES] = value;
      sync_threads(CONSUMED, COUNT);
      const int warp = lane_index() % GEMV_MAX_WARPS;
      return reduce_lanes<GEMV_MAX_WARPS>(warp < CONSUMERS ? sums[warp] : T{}, Plus{});
    }
  };

  // The blocks of x lie as [step] [warp] [token].
  static XBlock* x_blocks() { return reinterpret_cast<XBlock*>(shared_memory() + sizeof(Shared)); }

  // Returns the number of stages that a strip takes.
  int steps() const { return ceil_div(matrix.k_blocks, SPLITS); }

  __forceinline__ void load_strips(Ring<>& ring, GemvWork work) const {
    for (int strip = work.first_strip; strip < work.end_strip; ++strip) {
      const GemvPlace place = selector.place(work.problem, strip);
      matrix.with_strip<Formats...>(place.strip, [&]<class Slab>(const u8* slabs) {
        for (int k_block = 0; k_block < matrix.k_blocks; k_block += SPLITS) {
          const int bytes = min(SPLITS, matrix.k_blocks - k_block) * Slab::BYTES;
          ring.throttle(CONSUMERS * Slab::BYTES);
          ring.fill(Selector::SEGMENTS * bytes, [&](u8* stage, MBarrier& full) {
#pragma unroll
            for (int i = 0; i < Selector::SEGMENTS; ++i) {
              const i64 slab = i64(Round::first_strip(selector, place, i)) * matrix.k_blocks + k_block;
              tma_load_evict_first(stage + i * SPLITS * Slab::BYTES, slabs + slab * Slab::BYTES, bytes, full);
            }
          });
        }
      });
    }
  }

  __forceinline__ void multiply_strips(Ring<>& ring, GemvWork work, int warp) const {
    for (int round = work.first_strip; round < work.end_strip; round += Round::STRIPS) {
      const int strips = min(Round::STRIPS, work.end_strip - round);
      const auto end_round = Round::begin(matrix, selector, epilogue, work.problem, round, strips);
      for (int strip = 0; strip < strips; ++strip) {
        float2 acc;
        // Only the format counts here, and a stack of experts has just one.
        matrix.with_strip<Formats...>(round + strip,
                                      [&]<class Slab>(const u8*) { acc = multiply_strip<Slab>(ring, warp); });
        // The previous round's partial sums must be read before they are overwritten.
        if (strip == 0 && round > work.first_strip) sync_threads(CONSUMED, Consumers::COUNT);
        if (quad_lane() < TOKENS)
          Round::partial(warp, strip * CORE_MATRIX + fragment_row(), quad_lane() % TOKENS) = acc;
      }
      sync_threads(CONSUMED, Consumers::COUNT);
      end_round(SPLITS, [&](int token) {
        constexpr int WARPS = CONSUMERS / TOKENS;
        float squares = 0;
#pragma unroll
        for (int w = 0; w < WARPS; ++w) squares += Shared::get().squares[token * WARPS + w];
        return prologue.row_factor(squares);
      });
    }
  }

  // Converts this warp's K blocks of a row of x to f16. It loads several at once, because each round trip to L2 delays
  // the whole step.
  __forceinline__ void convert_x(GemvWork work, int warp) const {
    constexpr int LOADS = Prologue::Source::LOADS + (Prologue::NORM != NormOver::Nothing);
    // A batch is as large as the registers allow without a spill, and a block of fewer warps has twice as many.
    constexpr int PACKED_BATCH = LOADS == 1 ? 8 : LOADS == 2 ? 4 : 3;
    constexpr int LONE_BATCH = LOADS == 1 ? 7 : LOADS <= 4 ? 3 : 2;
    constexpr int BATCH = (TOKENS > 1 ? PACKED_BATCH : LONE_BATCH) * (THREADS <= 9 * LANES ? 2 : 1);
    const int lane = lane_index();
    const int row = selector.x_row(work.problem, warp / ROW_WARPS);
    const int row_steps = ceil_div(matrix.k_blocks, ROW_WARPS);
    const auto k_block = [&](int step) { return step * ROW_WARPS + warp % ROW_WARPS; };
    const auto column = [&](int step) { return k_block(step) * BLOCK_K + 4 * lane; };
    float4 x[BATCH];
    const auto load_weights = [&](int first) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) x[i] = prologue.weights_at(column(first + i));
    };
    load_weights(0);
    pdl_wait();
    const auto factors = prologue.factors(row, Consumers{});
    float squares = 0;
#pragma unroll 1
    for (int first = 0; first < row_steps; first += BATCH) {
      if (first > 0 || Prologue::NORM == NormOver::Nothing) load_weights(first);
      const auto cursor = [&](int i) { return prologue.cursor(row, column(first + i)); };
      squares += prologue.read(x, cursor, factors, work.leads);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Scaling scaling = Scaling::to_fit(__uint_as_float(warp_max(__float_as_uint(absmax(x[i])))));
        if (TOKENS > 1 ? k_block(first + i) >= matrix.k_blocks : first + i >= row_steps) continue;
        XBlock& x_block = x_blocks()[TOKENS > 1 ? k_block(first + i) * TOKENS + warp / ROW_WARPS
                                                : (first + i) * CONSUMERS + warp];
        const int t = lane / F16_K_STEPS, k_step = lane % F16_K_STEPS;
        reinterpret_cast<Words<2>*>(&x_block.values[k_step / 2 % 2][k_step / 4][t])[k_step % 2] = {
            half2::round(x[i].x * scaling.apply, x[i].y * scaling.apply).bits,
            half2::round(x[i].z * scaling.apply, x[i].w * scaling.apply).bits};
        if (lane == 0) x_block.scale = scaling.undo;
      }
    }
    if constexpr (Prologue::NORM == NormOver::Row) {
      squares = reduce_lanes(squares, Plus{});
      if (lane == 0) Shared::get().squares[warp] = squares;
    }
    sync_warp();
  }

  // An MMA has eight columns of B, of which a token takes two. The even one gets the first half of a K block's
  // k-steps and the odd one the second, which halves the loads of x. Lane t of a quad ends up with token t.
  template <class Slab>
  __forceinline__ float2 multiply_strip(Ring<>& ring, int warp) const {
    float2 acc = {};
    const XBlock* x_block = x_blocks() + warp * TOKENS;
#pragma unroll 1
    for (int first = 0; first < matrix.k_blocks; first += SPLITS, x_block += CONSUMERS * TOKENS) {
      const Ring<>::ConsumerStage stage = ring.wait_full();
      if (first + warp % SPLITS < matrix.k_blocks) {
        const auto& values = x_block[fragment_row() / 2 % TOKENS].values;
        const Words<4> x[2] = {values[0][fragment_row() % 2][quad_lane()],
                               values[1][fragment_row() % 2][quad_lane()]};
        const AsF16<Slab> slab(stage.bytes() + warp * Slab::BYTES);
        float half_acc[2][4] = {};
#pragma unroll
        for (int i = 0; i < F16_K_STEPS; ++i) {
          const int k_half = i % 2, k_step = i / 2;
          const u32* b = x[k_step / 2].at + k_step % 2 * 2;
          mma(half_acc[k_half], slab.fragment(4 * k_half + k_step), {b[0], b[1]});
        }
        const float scale = x_block[quad_lane() % TOKENS].scale;
        acc.x += (half_acc[0][0] + half_acc[1][1]) * scale;
        acc.y += (half_acc[0][2] + half_acc[1][3]) * scale;
      }
      stage.release();
    }
    return acc;
  }
};
