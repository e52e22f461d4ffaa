// Converts rows of f32 to a GEMM's f16 activations, with a fused RMS norm.
//
// Maths:  y = x * norm_weight. Each token's y is scaled by a power of two, so that its L2 norm is below 2^15.
//         No value then overflows f16, and matmul/headroom.cuh can bound its products with the weights.
// Layout: matmul/prologue.cuh in, common/f16_activations.cuh out.
// Grid:   a block for each TOKENS tokens. A thread takes four columns from each quarter of a K block, which
//         make one row of each of two core matrices. Such a row is half a 32-byte sector, so long steps take
//         tokens in pairs, in neighbouring lanes.
// Limit:  memory bandwidth for many tokens, and latency for few.
#pragma once

#include "arch/sync.cuh"
#include "common/f16_activations.cuh"
#include "common/reduce.cuh"
#include "common/scaling.cuh"
#include "matmul/headroom.cuh"
#include "matmul/prologue.cuh"

template <int TOKENS, bool BY_TOKEN, class Prologue>
struct NormToF16 {
  Prologue prologue;
  RowScatter scatter;
  F16Activations activations;
  Headroom headroom;
  i64 rows;

  void run() const {
    pdl_launch_dependents();
    const u32 thread = threadIdx.x / TOKENS;
    const int first = thread / 8 * BLOCK_K + thread % 8 * 4;
    const int end = round_up(prologue.columns, BLOCK_K);
    // Most rows take one pass of the block, so the first pass stays in registers. Its weights may be loaded before
    // the PDL wait.
    const Weights first_weights = weights(first);
    pdl_wait();

    const auto for_each_token = scatter.begin(row(), thread, THREADS / TOKENS);
    RowStats stats = {};
    const Columns16 first_y = load_y(first, first_weights, stats);
    // The loops' bounds are the same for all threads, because a norm of each K block shuffles.
    for (int column = first + PASS; column - first < end; column += PASS)
      load_y(column, weights(column), stats);
    stats = reduce_block<TOKENS>(stats, Plus{});

    // The squares of very large or very small numbers leave f32's range. A looser bound then serves.
    const bool squares_fit = stats.y_squares > 0x1p-100f && is_finite(stats.y_squares);
    const Scaling scaling = Scaling::to_fit(squares_fit ? sqrtf(stats.y_squares) : stats.y_l2_bound);
    if (first < end) store(first, first_y, scaling.apply);
    for (int column = first + PASS; column - first < end; column += PASS) {
      RowStats unused = {};
      const Columns16 y = load_y(column, weights(column), unused);
      if (column < end) store(column, y, scaling.apply);
    }
    for_each_token([&](int token) {
      const float scale = scaling.undo * prologue.row_factor(stats.x_squares);
      activations.scales[token] = scale;
      if (headroom.inv_scales)
        headroom.set(token, squares_fit ? stats.dot_bound * scaling.apply : FLOAT_MAX, scale);
    });
  }

 private:
  static constexpr int PASS = THREADS / TOKENS * 16;  // the columns that the block covers at once

  int row() const { return min(int(blockIdx.x * TOKENS + threadIdx.x % TOKENS), int(rows) - 1); }

  struct Columns16 {
    float4 quarters[4];
  };

  struct Weights {
    Columns16 norm, column_absmax;
  };

  struct RowStats {
    float x_squares, y_squares;
    float y_l2_bound;  // an upper bound on y's L2 norm that needs no squares
    float dot_bound;   // see matmul/headroom.cuh

    RowStats operator+(RowStats b) const {
      return {x_squares + b.x_squares, y_squares + b.y_squares, y_l2_bound + b.y_l2_bound,
              dot_bound + b.dot_bound};
    }

    friend RowStats shuffle_xor(RowStats a, int mask) {
      return {::shuffle_xor(a.x_squares, mask), ::shuffle_xor(a.y_squares, mask),
              ::shuffle_xor(a.y_l2_bound, mask), ::shuffle_xor(a.dot_bound, mask)};
    }
  };

  Weights weights(int column) const {
    Weights weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights.norm.quarters[i] = prologue.weights_at(column + 32 * i);
      weights.column_absmax.quarters[i] = headroom.column_absmax_at(column + 32 * i, prologue.columns);
    }
    return weights;
  }

  // Loads this thread's columns of one pass, returns their y, and adds them to `stats`.
  __forceinline__ Columns16 load_y(int column, const Weights& weights, RowStats& stats) const {
    Columns16 values;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const SourceVector x =
          prologue.source.at(prologue.cursor(row(), column + 32 * i), ElementwiseSource::Factors{});
      values.quarters[i] = x.values;
      squares += x.squares;
    }
    stats.x_squares += squares;
    float factor = 1;
    if (Prologue::NORM == NormOver::KBlock)
      factor = prologue.norm_factor(reduce_lanes<8 * TOKENS, TOKENS>(squares, Plus{}));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 y = values.quarters[i] = scaled(weights.norm.quarters[i] * values.quarters[i], factor);
      const float4 terms = weights.column_absmax.quarters[i] * y;
      const float dot_bound = fabsf(terms.x) + fabsf(terms.y) + fabsf(terms.z) + fabsf(terms.w);
      stats = stats + RowStats{0, dot(y, y), 2 * absmax(y), dot_bound};
    }
    return values;
  }

  void store(int column, const Columns16& values, float factor) const {
    Words<4> cores[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 y = values.quarters[i];
      cores[0].at[i] = half2::round(y.x * factor, y.y * factor).bits;
      cores[1].at[i] = half2::round(y.z * factor, y.w * factor).bits;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = F16Activations::permuted_index(column + 2 * i);
      *(BY_TOKEN ? activations.at_by_token<Words<4>>(row(), index) : activations.at<Words<4>>(row(), index)) =
          cores[i];
    }
  }
};
