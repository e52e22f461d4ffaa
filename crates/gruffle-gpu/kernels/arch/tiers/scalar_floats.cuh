// The f32 MMA of arch/fragment.cuh as scalar FMAs, for the tiers without tf32.
#pragma once

#include "arch/fragment.cuh"

struct FloatFragmentA {
  float rows[2][4];

  FloatFragmentA(float upper, float lower) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      rows[0][k] = shuffle<4>(upper, k);
      rows[1][k] = shuffle<4>(lower, k);
    }
  }
};

inline void mma(float* acc, const FloatFragmentA& a, const float (&b)[4][CORE_MATRIX]) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const float2 columns = reinterpret_cast<const float2*>(b[k])[quad_lane()];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      acc[2 * row] += a.rows[row][k] * columns.x;
      acc[2 * row + 1] += a.rows[row][k] * columns.y;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) settle(acc[i]);
}
