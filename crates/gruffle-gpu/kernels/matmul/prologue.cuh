// The input of a GEMM or GEMV: rows of f32, with an optional fused RMS norm.
//
// The norm's weights are applied on the way in. Its division is the same for a whole row, so it is deferred
// until after the dot products, and nothing waits for the sum of squares.
#pragma once

#include "arch/prelude.cuh"

inline float sum_of_squares(float4 x) { return x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w; }

inline float absmax(float4 x) { return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))); }

inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

// Maps each token of a GEMM to its input row, as a grouped GEMM needs. Null `rows` means the identity.
struct RowGather {
  const int* rows;

  int operator[](int token) const { return rows ? rows[token] : token; }
};

struct NormPrologue {
  const float* rows;
  const float* norm_weights;  // null without a norm
  int columns;                // a multiple of 4
  float epsilon;

  // Loads four columns, or zeros past the row's end.
  float4 values(i64 row, int column) const {
    return column < columns ? *reinterpret_cast<const float4*>(rows + row * columns + column) : float4{};
  }

  // Loads four norm weights. It avoids __ldg, because the assembler would move such a load past the PDL wait.
  float4 norm_weights_at(int column) const {
    return norm_weights && column < columns ? *reinterpret_cast<const float4*>(norm_weights + column)
                                            : float4{1, 1, 1, 1};
  }

  // Returns the factor by which the norm multiplies a row: 1 / RMS.
  float norm_factor(float squares) const { return norm_weights ? rsqrtf(squares / columns + epsilon) : 1.0f; }
};
