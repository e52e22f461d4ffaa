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

// Quantizes the four columns at `cursor_of(index)` for each multiple of four below `end`, which is a multiple of
// 4 * LANES, and calls `store(index, quantized)`. It returns the factor that the dot products lack. The whole block
// must call this, and is synchronised by it.
template <class Prologue>
__forceinline__ float quantize_row(const Prologue& prologue, typename Prologue::Factors factors, bool keeps,
                                   int end, auto cursor_of, auto store) {
  constexpr int BATCH = Prologue::Source::LOADS <= 2 ? 4 : Prologue::Source::LOADS == 3 ? 3 : 2;
  float squares = 0;
  for (int first = 4 * threadIdx.x; first < end; first += BATCH * 4 * THREADS) {
    const auto index = [&](int i) { return first + i * 4 * THREADS; };
    const auto cursor = [&](int i) { return cursor_of(index(i)); };
    float4 x[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) x[i] = prologue.weights_at(cursor(i).column);
    squares += prologue.read(x, cursor, factors, keeps);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (index(i) < end) store(index(i), Quantized::of(x[i]));
    }
  }
  if constexpr (Prologue::NORM == NormOver::Row) return prologue.norm_factor(reduce_block(squares, Plus{}));
  __syncthreads();
  return 1;
}

template <class Prologue>
struct NormToInt8 {
  Prologue prologue;
  RowScatter scatter;
  Int8Activations activations;

  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    const int row = blockIdx.x;
    const auto for_each_token = scatter.begin(row, threadIdx.x, THREADS);
    const int end = round_up(prologue.columns, BLOCK_K);
    const auto cursor = [&](int column) { return prologue.cursor(row, column); };
    const auto store_within = [&](int column, Quantized x) {
      if (column < end) store(row, column, x);
    };
    const float factor = quantize_row(prologue, ElementwiseSource::Factors{}, false, round_up(end, 4 * LANES),
                                      cursor, store_within);
    for_each_token([&](int token) { activations.scales[token] = factor; });
  }

 private:
  void store(int token, int column, Quantized x) const {
    Int8Tile& to = *activations.at(token, column / BLOCK_K);
    const int in_eight = token % CORE_MATRIX, k_step = column % BLOCK_K / LANE_COLUMNS;
    to.core_matrices[column % BLOCK_K / 16][in_eight].at[column / 4 % 4] = x.bytes;
    if (column % LANE_COLUMNS > 0) return;
    to.scales[k_step][in_eight] = x.scale;
    to.sums[k_step][in_eight] = x.sum;
    to.first_half_sums[k_step][in_eight] = x.first_half_sum;
  }
};
