// Quantizes rows of f32 to the int8 GEMM's activations, with a fused RMS norm.
//
// Maths:  absmax quantization: each 32 columns are scaled so that their largest magnitude is 127, and rounded
//         to the nearest.
// Layout: matmul/prologue.cuh in, matmul/int8/activations.cuh out.
// Grid:   a block for each token. A thread takes four columns at a time.
// Limit:  memory bandwidth for many tokens, and latency for few.
#pragma once

#include "arch/sync.cuh"
#include "matmul/int8/activations.cuh"

// Calls `store(column, quantized)` for each four columns below `end`, a multiple of 4 * LANES, and returns
// the norm's factor. The whole block must call this, and is synchronised by it.
template <int BATCH>
__forceinline__ float quantize_row(const NormPrologue& prologue, i64 row, int end, auto store) {
  float squares = 0;
  for (int first = 4 * threadIdx.x; first < end; first += BATCH * 4 * THREADS) {
    const auto column = [&](int i) { return first + i * 4 * THREADS; };
    float4 x[BATCH], norm_weights[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      x[i] = prologue.values(row, column(i));
      norm_weights[i] = prologue.norm_weights_at(column(i));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      squares += sum_of_squares(x[i]);
      if (column(i) < end) store(column(i), Quantized::of(x[i] * norm_weights[i]));
    }
  }
  return prologue.norm_factor(reduce_block(squares, Plus{}));
}

struct NormToInt8 {
  NormPrologue prologue;
  RowGather gather;
  Int8Activations activations;

  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    const int token = blockIdx.x;
    const int in_eight = token % CORE_MATRIX;
    const int end = round_up(prologue.columns, BLOCK_K);
    const float factor =
        quantize_row<4>(prologue, gather[token], round_up(end, 4 * LANES), [&](int column, Quantized x) {
          if (column >= end) return;
          Int8Tile& to = *activations.at(token, column / BLOCK_K);
          const int k_step = column % BLOCK_K / LANE_COLUMNS;
          to.core_matrices[column % BLOCK_K / 16][in_eight].at[column / 4 % 4] = x.bytes;
          if (column % LANE_COLUMNS > 0) return;
          to.scales[k_step][in_eight] = x.scale;
          to.sums[k_step][in_eight] = x.sum;
          to.first_half_sums[k_step][in_eight] = x.first_half_sum;
        });
    if (threadIdx.x == 0) activations.scales[token] = factor;
  }
};
