// The int8 GEMV of the tiers without wgmma: weights of any format times one token, with a fused RMS norm.
//
// Maths:  quantized weights multiply x as int8, by dp4a. Float weights multiply x as f32.
// Layout: weights/slab.cuh. A block's strips are contiguous in memory.
// Grid:   each block quantizes x for itself, and takes its strips in rounds of GEMV_ROUND_STRIPS. Split-K
//         cuts each strip into `split_k` splits, which the warps take in turn. A warp loads several slabs
//         straight to its registers before it uses the first.
// Limit:  memory bandwidth, and the gaps between kernels.
#pragma once

#include "arch/sync.cuh"
#include "matmul/epilogues.cuh"
#include "matmul/int8/norm_to_int8.cuh"
#include "weights/matrix.cuh"

template <class Epilogue, class... Formats>
struct Int8Gemv {
  Matrix matrix;
  NormPrologue prologue;
  int strips;
  int split_k;  // up to INT8_GEMV_MAX_SPLIT_K
  Epilogue epilogue;

  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    const int warp = warp_index();
    const int first = i64(strips) * blockIdx.x / gridDim.x;
    const int end = i64(strips) * (blockIdx.x + 1) / gridDim.x;
    if (first == end) return;
    const float factor = quantize_row<4>(prologue, 0, round_up(matrix.k_blocks, BATCH) * BLOCK_K, store_x);
    for (int round = first; round < end; round += GEMV_ROUND_STRIPS) {
      // One thread runs the epilogue of each pair of rows. Its loads start here, to overlap with the round.
      const int round_strips = min(GEMV_ROUND_STRIPS, end - round);
      const bool runs_epilogue = threadIdx.x < round_strips * CORE_MATRIX;
      const int row = round * STRIP + (runs_epilogue ? 2 * threadIdx.x : 0);
      const float2 row_scales = matrix.scales(row);
      const auto store = epilogue.for_gemv(row);

      for (int task = warp; task < round_strips * split_k; task += THREADS / LANES) {
        const int strip = task / split_k, split = task % split_k;
        float2 acc;
        matrix.with_strip<Formats...>(
            round + strip, [&]<class Slab>(const u8* slabs) { acc = multiply_split<Slab>(slabs, split); });
        const auto reduce_row = [](float sum) {
          return reduce_lanes<LANES, CREW>(reduce_lanes<4>(sum, Plus{}), Plus{});
        };
        acc = {reduce_row(acc.x), reduce_row(acc.y)};
        if (lane_index() == 4 * fragment_row())
          shared_sums().partials[split][strip * CORE_MATRIX + fragment_row()] = acc;
      }
      __syncthreads();
      if (runs_epilogue) {
        float2 acc = {};
        for (int split = 0; split < split_k; ++split) {
          const float2 partial = shared_sums().partials[split][threadIdx.x];
          acc.x += partial.x;
          acc.y += partial.y;
        }
        store({acc.x * row_scales.x * factor, acc.y * row_scales.y * factor});
      }
      __syncthreads();
    }
  }

  // The number of slabs that a warp takes at a time.
  static constexpr int BATCH = INT8_GEMV_BATCH_SLABS * CREWS_IN_WARP;

  // The split-K partial sums. Shared memory holds these, and then the K blocks of x, padded with zeros to a
  // whole batch.
  struct SplitKPartials {
    float2 partials[INT8_GEMV_MAX_SPLIT_K][GEMV_ROUND_STRIPS * CORE_MATRIX];
  };

  // One K block of x, quantized to int8.
  struct XBlock {
    Words<4> bytes[2][4];        // [which half of the K block] [t] [core matrix]
    float4 stats[INT8_K_STEPS];  // each k-step's scale, the sums of its two halves, and its whole sum
  };

 private:
  static SplitKPartials& shared_sums() { return *reinterpret_cast<SplitKPartials*>(shared_memory()); }
  static XBlock* x_blocks() { return reinterpret_cast<XBlock*>(shared_memory() + sizeof(SplitKPartials)); }

  static void store_x(int column, Quantized x) {
    XBlock& x_block = x_blocks()[column / BLOCK_K];
    const int core_matrix = column % BLOCK_K / 16;
    x_block.bytes[core_matrix / 4][column / 4 % 4].at[core_matrix % 4] = x.bytes;
    if (column % LANE_COLUMNS == 0)
      x_block.stats[core_matrix / 2] = {x.scale, x.first_half_sum, x.sum - x.first_half_sum, x.sum};
  }

  template <class Slab>
  __forceinline__ float2 multiply_split(const u8* slabs, int split) const {
    // A slab of floats has about as many bytes as four quantized slabs.
    constexpr int AT_ONCE = Slab::IS_CODED ? INT8_GEMV_BATCH_SLABS : 1;
    float acc[2] = {};
#pragma unroll 1
    for (int batch = split * BATCH; batch < matrix.k_blocks; batch += split_k * BATCH) {
#pragma unroll 1
      for (int done = 0; done < INT8_GEMV_BATCH_SLABS; done += AT_ONCE) {
        const int first = batch + lane_index() / CREW * INT8_GEMV_BATCH_SLABS + done;
        // Past the row's end the last slab stands in, and multiplies the zeros that pad x.
        Slab loaded[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
          loaded[i] = Slab(slabs + i64(min(first + i, matrix.k_blocks - 1)) * Slab::BYTES);
        // This keeps the assembler from delaying a load until the slabs before it are done.
        sync_warp();
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) multiply_slab(acc, loaded[i], first + i);
      }
    }
    return {acc[0], acc[1]};
  }

  template <class Slab>
  __forceinline__ void multiply_slab(float* acc, const Slab& slab, int k_block) const {
    constexpr int GROUPS = Slab::GROUPS;
    constexpr int GROUP_CORE_MATRICES = 2 / GROUPS;
    const XBlock& x_block = x_blocks()[k_block];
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

  __forceinline__ void multiply_slab(float* acc, const F16Slab& slab, int k_block) const {
#pragma unroll
    for (int k_step = 0; k_step < F16_K_STEPS; ++k_step) {
      const int column = k_block * BLOCK_K + quad_lane() * LANE_COLUMNS + 4 * k_step;
      const float4 x = prologue.values(0, column) * prologue.norm_weights_at(column);
      const Fragment weights = slab.fragment(k_step);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const half2 low{weights.cores[row]}, high{weights.cores[2 + row]};
        acc[row] += low[0] * x.x + low[1] * x.y + high[0] * x.z + high[1] * x.w;
      }
    }
  }
};
