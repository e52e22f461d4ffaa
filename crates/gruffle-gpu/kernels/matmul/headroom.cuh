// Overflow-proof scales for a fused GLU, whose epilogue writes f16 before any thread knows a token's absmax.
//
// Each token gets the lesser of two bounds on gate * up:
//   - By Cauchy-Schwarz, the largest L2 norms of a gate row and of an up row, times the token's squared L2
//     norm.
//   - The square of the token's `dot_bound`: the sum of its magnitudes, each times the absmax of the weights
//     in its column.
// The first is tighter for most tokens, and the second where an outlier meets small weights. The bound is
// scaled to the top of f16, so nothing overflows, and the 30 binades below it have full precision. A clamped GLU has a bound of its own.
#pragma once

#include "arch/prelude.cuh"

struct Headroom {
  const float* column_absmax;  // the weights' absmax by column; null for a clamped GLU
  float* inv_scales;  // the factor that the epilogue applies to each token's products; null without a GLU
  float* scales;      // the token scales of the activations that the GLU writes
  float row_norm_product;  // the largest L2 norm of a gate row, times that of an up row

  float4 column_absmax_at(int column, int columns) const {
    return column_absmax && column < columns ? *reinterpret_cast<const float4*>(column_absmax + column)
                                             : float4{};
  }

  // Sets a token's scales. `dot_bound` and `scale` describe the token in the GEMM's f16 input, where its L2
  // norm must be below 2^15.
  void set(int token, float dot_bound, float scale) const {
    if (!column_absmax) {
      inv_scales[token] = 0x1p10f;
      scales[token] = 0x1p-10f;
      return;
    }
    // The margin between 60,000 and f16's limit of 65,504 allows for rounding.
    const float product_scale =
        fmaxf(fminf(row_norm_product * 0x1p30f, dot_bound * dot_bound) * (1.0f / 60000), 0x1p-100f);
    inv_scales[token] = fast_reciprocal(product_scale);
    scales[token] = scale * product_scale * scale;
  }
};
