// FlashAttention's online softmax for a crew's 16 query rows.
//
// Scores and outputs have the MMA accumulator layout: element i of lane 4g + t is at row g + 8 * (i / 2 % 2),
// column 8 * (i / 4) + 2t + i % 2.
#pragma once

#include "arch/fragment.cuh"
#include "common/reduce.cuh"

template <int HEAD>
struct OnlineSoftmax {
  // The initial row maximum is finite, or a row whose keys are all masked would compute -inf minus -inf.
  static constexpr float NO_SCORE = -0x1p100f;
  // The row maximum is lowered by this much, so that probabilities reach 2^10 and a long tail of small ones
  // keeps its precision in f16.
  static constexpr float LOG2_MAX_PROB = 10;

  float acc[HEAD / 2] = {};                 // the output P V, not yet normalised
  float row_max[2] = {NO_SCORE, NO_SCORE};  // the largest scaled score so far, less LOG2_MAX_PROB
  float lane_sum[2] = {};                   // this lane's part of each row's sum of probabilities

  // Applies the causal mask and the sliding window to scores whose first column is key `first_key`. Each row also
  // sees so many keys `ahead` of its position.
  template <int N>
  static void mask(float (&scores)[N], int first_key, const int (&positions)[2], const int (&ahead)[2],
                   u32 window) {
    const int key = first_key + 2 * quad_lane();
    // A key past the last has a negative distance from it, so one unsigned comparison tests both limits.
    const int distances[2] = {positions[0] + ahead[0] - key, positions[1] + ahead[1] - key};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 distance = distances[i / 2 % 2] - (i / 4 * CORE_MATRIX + i % 2);
      if (distance >= window + ahead[i / 2 % 2]) scores[i] = minus_infinity();
    }
  }

  // Turns scores into f16 probabilities (operand A of P V), and rescales `acc` to the new row maximum.
  template <int N>
  __forceinline__ void update(float (&scores)[N], float scale, Fragment (&probs)[N / 8]) {
    finish(scores, exponentiate(scores, scale), probs);
  }

  // Turns scores into probabilities, and returns the factor that each of the lane's two rows of `acc` lacks.
  // It leaves `acc` alone, so the previous P V may still be running.
  template <int N>
  __forceinline__ float2 exponentiate(float (&scores)[N], float scale) {
    float rescales[2];
#pragma unroll
    for (int row_half = 0; row_half < 2; ++row_half) {
      float new_max = minus_infinity();
#pragma unroll
      for (int i = 2 * row_half; i < N; i += 4) new_max = fmaxf(new_max, fmaxf(scores[i], scores[i + 1]));
      new_max = fmaxf(row_max[row_half], reduce_lanes<4>(new_max, Max{}) * scale - LOG2_MAX_PROB);
      rescales[row_half] = fast_exp2(row_max[row_half] - new_max);
      row_max[row_half] = new_max;
      lane_sum[row_half] *= rescales[row_half];
#pragma unroll
      for (int i = 2 * row_half; i < N; i += 4) {
        scores[i] = fast_exp2(scores[i] * scale - new_max);
        scores[i + 1] = fast_exp2(scores[i + 1] * scale - new_max);
        lane_sum[row_half] += scores[i] + scores[i + 1];
      }
    }
    return {rescales[0], rescales[1]};
  }

  // Rescales `acc`, and rounds the probabilities that `exponentiate` has made to f16.
  template <int N>
  __forceinline__ void finish(const float (&wide_probs)[N], float2 rescales, Fragment (&probs)[N / 8]) {
#pragma unroll
    for (int i = 0; i < HEAD / 2; ++i) acc[i] *= i & 2 ? rescales.y : rescales.x;
#pragma unroll
    for (int i = 0; i < N; i += 2)
      probs[i / 8].cores[i / 2 % 4] = half2::round(wide_probs[i], wide_probs[i + 1]).bits;
  }

  // The sum of the probabilities in one of the lane's two rows, over the quad that shares the row.
  float row_sum(int row_half) const { return reduce_lanes<4>(lane_sum[row_half], Plus{}); }
};
