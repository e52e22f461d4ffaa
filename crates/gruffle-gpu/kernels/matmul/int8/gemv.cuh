// The int8 GEMV of the tiers without wgmma: weights of any format times one token. matmul/gemv.cuh describes its
// batches, and how it meets experts.
//
// Maths:  quantized weights multiply x as int8, by dp4a. Float weights multiply x as f32.
// Layout: weights/slab.cuh. A block's strips are contiguous in memory, within each segment.
// Grid:   each block quantizes x for itself, and takes its strips in rounds. Split-K cuts each segment of a strip
//         into `split_k` splits, which the warps take in turn. A warp loads several slabs straight to its
//         registers before it uses the first.
// Limit:  memory bandwidth, and the gaps between kernels.
#pragma once

#include "matmul/epilogues.cuh"
#include "matmul/gemv.cuh"
#include "matmul/int8/norm_to_int8.cuh"

// A crew takes CREW_SLABS consecutive slabs at a time, and a strip has up to MAX_SPLITS splits in all.
template <int CREW_SLABS, int MAX_SPLITS, class Selector, class Prologue, class Epilogue, class... Formats>
struct Int8Gemv {
  Matrix matrix;
  Selector selector;
  Prologue prologue;
  Epilogue epilogue;
  i64 split_k;

  __forceinline__ void run(u32 block = blockIdx.x) const {
    selector.start();
    const int warp = warp_index();
    const GemvWork work = selector.grid.work(block);
    if (selector.grid.is_spare(block) || work.first_strip == work.end_strip) return pdl_wait();
    if constexpr (!Selector::IS_ROUTED) {
      prefetch(work, warp, WARPS);
    } else if (warp == WARPS - 1) {
      selector.select(work, Shared::get().experts);
      sync_warp();
      prefetch(work, 0, 1);
    }
    pdl_wait();
    const auto factors = prologue.factors(selector.x_row(work.problem, 0), RowThreads{});
    const int columns = padded_k_blocks() * BLOCK_K;
    const auto cursor = [&](u32 index) {
      const int segment = SEGMENTS == 1 ? 0 : min(index / columns, SEGMENTS - 1u);
      return prologue.cursor(selector.x_row(work.problem, segment), index - segment * columns);
    };
    const float factor = quantize_row(prologue, factors, work.leads, SEGMENTS * columns, cursor, store_x);

    const u32 splits = SEGMENTS * u32(split_k);
    for (int round = work.first_strip; round < work.end_strip; round += Round::STRIPS) {
      const int strips = min(Round::STRIPS, work.end_strip - round);
      const auto end_round = Round::begin(matrix, selector, epilogue, work.problem, round, strips);
      for (u32 task = warp; task < strips * splits; task += WARPS) {
        const u32 strip = task / splits, split = task % splits;
        const int segment = SEGMENTS == 1 ? 0 : split / u32(split_k);
        const Input input = {x_blocks() + segment * padded_k_blocks(), selector.x_row(work.problem, segment),
                             factors};
        const GemvPlace place = selector.place(work.problem, round + strip);
        float2 acc;
        matrix.with_strip<Formats...>(
            Round::first_strip(selector, place, segment) + place.strip, [&]<class Slab>(const u8* slabs) {
              acc = multiply_split<Slab>(slabs, input, split - segment * int(split_k));
            });
        const auto reduce_row = [](float sum) {
          return reduce_lanes<LANES, CREW>(reduce_lanes<4>(sum, Plus{}), Plus{});
        };
        acc = {reduce_row(acc.x), reduce_row(acc.y)};
        if (lane_index() == 4 * fragment_row())
          Round::partial(split, strip * CORE_MATRIX + fragment_row()) = acc;
      }
      __syncthreads();
      end_round(split_k, [&](int) { return factor; });
      __syncthreads();
    }
  }

  // Shared memory holds this, and then each segment's K blocks of x, padded with zeros to a whole batch.
  using Round = GemvRound<Selector, INT8_GEMV_PARTIALS, MAX_SPLITS, THREADS>;
  using Shared = typename Round::Shared;

  // One K block of x, quantized to int8.
  struct XBlock {
    Words<4> bytes[2][4];        // [which half of the K block] [t] [core matrix]
    float4 stats[INT8_K_STEPS];  // each k-step's scale, the sums of its two halves, and its whole sum
  };

 private:
  static constexpr int SEGMENTS = Selector::SEGMENTS, WARPS = THREADS / LANES;
  static constexpr int BATCH = CREW_SLABS * CREWS_IN_WARP;  // the slabs that a warp takes at a time

  // One segment's x. Quantized weights read its blocks, and floats read its row again.
  struct Input {
    const XBlock* blocks;
    int row;
    typename Prologue::Factors factors;
  };

  static XBlock* x_blocks() { return reinterpret_cast<XBlock*>(shared_memory() + sizeof(Shared)); }
  int padded_k_blocks() const { return round_up(matrix.k_blocks, BATCH); }

  // Fetches the block's first weights into L2, so that memory is busy while x is quantized.
  __forceinline__ void prefetch(GemvWork work, int warp, int warps) const {
    constexpr int LINE_BYTES = 128, SEGMENT_BYTES = (48 << 10) / SEGMENTS;
    const int strip_bytes = matrix.k_blocks * least(Formats::Slab::BYTES...);
#pragma unroll 1
    for (int strip = warp; strip < work.end_strip - work.first_strip; strip += warps) {
      const int bytes = min(strip_bytes, SEGMENT_BYTES - strip * strip_bytes);
      if (bytes <= 0) break;
      const GemvPlace place = selector.place(work.problem, work.first_strip + strip);
#pragma unroll
      for (int segment = 0; segment < SEGMENTS; ++segment) {
        matrix.with_strip<Formats...>(
            Round::first_strip(selector, place, segment) + place.strip, [&]<class Slab>(const u8* first) {
#pragma unroll 1
              for (int offset = lane_index() * LINE_BYTES; offset < bytes; offset += LANES * LINE_BYTES)
                prefetch_l2(first + offset);
            });
      }
    }
  }

  static void store_x(int column, Quantized x) {
    XBlock& x_block = x_blocks()[column / BLOCK_K];
    const int core_matrix = column % BLOCK_K / 16;
    x_block.bytes[core_matrix / 4][column / 4 % 4].at[core_matrix % 4] = x.bytes;
    if (column % LANE_COLUMNS == 0)
      x_block.stats[core_matrix / 2] = {x.scale, x.first_half_sum, x.sum - x.first_half_sum, x.sum};
  }

  template <class Slab>
  __forceinline__ float2 multiply_split(const u8* slabs, const Input& input, int split) const {
    // A slab of floats has about as many bytes as four quantized slabs.
    constexpr int AT_ONCE = Slab::IS_CODED ? CREW_SLABS : 1;
    float acc[2] = {};
#pragma unroll 1
    for (int batch = split * BATCH; batch < matrix.k_blocks; batch += int(split_k) * BATCH) {
#pragma unroll 1
      for (int done = 0; done < CREW_SLABS; done += AT_ONCE) {
        const int first = batch + lane_index() / CREW * CREW_SLABS + done;
        // Past the row's end the last slab stands in, and multiplies the zeros that pad x.
        Slab loaded[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
          loaded[i] = Slab(slabs + i64(min(first + i, matrix.k_blocks - 1)) * Slab::BYTES);
        // This keeps the assembler from delaying a load until the slabs before it are done.
        sync_warp();
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) multiply_slab(acc, loaded[i], input, first + i);
      }
    }
    return {acc[0], acc[1]};
  }

  template <class Slab>
  __forceinline__ void multiply_slab(float* acc, const Slab& slab, const Input& input, int k_block) const {
    constexpr int GROUPS = Slab::GROUPS;
    constexpr int GROUP_CORE_MATRICES = 2 / GROUPS;
    const XBlock& x_block = input.blocks[k_block];
    const Words<4> x[2] = {x_block.bytes[0][quad_lane()], x_block.bytes[1][quad_lane()]};
    const float4 own_stats = x_block.stats[quad_lane()];
    const AsInt8<Slab> weights(slab);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        const float sum = GROUPS == 1 ? own_stats.w : group == 0 ? own_stats.y : own_stats.z;
        if (weights.HAS_OFFSETS) acc[row] += weights.offsets[row][group] * sum;
#pragma unroll
        for (int k_step = 0; k_step < INT8_K_STEPS; ++k_step) {
          int dot = MAGIC_BITS;
#pragma unroll
          for (int i = 0; i < GROUP_CORE_MATRICES; ++i) {
            const int core_matrix = 2 * k_step + group + i;
            dot = dot4(weights.bytes(row, core_matrix), x[core_matrix / 4].at[core_matrix % 4], dot);
          }
          acc[row] += (__int_as_float(dot) - MAGIC_FLOAT) *
                      shuffle<4>(weights.scales[row][group] * own_stats.x, k_step);
        }
      }
    }
  }

  __forceinline__ void multiply_slab(float* acc, const F16Slab& slab, const Input& input, int k_block) const {
    // A source with many loads has no registers for those of a whole slab.
    constexpr int UNROLLED = Prologue::Source::LOADS <= 2 ? F16_K_STEPS : F16_K_STEPS / 2;
    float dots[2] = {}, squares = 0;
#pragma unroll UNROLLED
    for (int k_step = 0; k_step < F16_K_STEPS; ++k_step) {
      const int column = k_block * BLOCK_K + quad_lane() * LANE_COLUMNS + 4 * k_step;
      const SourceVector vector = prologue.source.at(prologue.cursor(input.row, column), input.factors);
      const float4 x = vector.values * prologue.weights_at(column);
      const Fragment weights = slab.fragment(k_step);
      squares += vector.squares;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const half2 low{weights.cores[row]}, high{weights.cores[2 + row]};
        dots[row] += low[0] * x.x + low[1] * x.y + high[0] * x.z + high[1] * x.w;
      }
    }
    float factor = 1;
    if (Prologue::NORM == NormOver::KBlock) factor = prologue.norm_factor(reduce_lanes<4>(squares, Plus{}));
    acc[0] += dots[0] * factor;
    acc[1] += dots[1] * factor;
  }
};
