// The experts' outputs, with a row for each assignment (a token-expert pair), as the kernels after a matmul read them.
//
// A grouped GEMM's outputs are top-k times the residual stream, and cross memory twice. So they take 16 bits each.
#pragma once

#include "matmul/epilogues.cuh"

// Two numbers in block floating point: 12 signed bits each, and then the f32 exponent of the larger. The larger has the
// precision of f16 and the range of f32, so no scale is needed. The smaller has the same absolute error.
struct SharedExponentPair {
  u32 bits;

  // If either number is not finite, neither is after rounding.
  static SharedExponentPair round(float2 x) {
    constexpr float MAGIC = 0x1.8p23f;
    // The factor keeps the larger number from rounding up to 2^11.
    const float bound = fmaf(fmaxf(fabsf(x.x), fabsf(x.y)), 1 + 0x1p-11f, fmaf(x.x + x.y, 0, 0x1p-110f));
    const u32 exponent = __float_as_uint(bound) >> 23 & 0xff;
    const float scale = __uint_as_float((254 + 10 - exponent) << 23);
    const u32 first = __float_as_uint(fmaf(x.x, scale, MAGIC)),
              second = __float_as_uint(fmaf(x.y, scale, MAGIC));
    return {first << 20 | (second & 0xfff) << 8 | exponent};
  }

  float2 widen() const {
    const float unit = __uint_as_float(bits << 24 >> 1) * 0x1p-10f;
    return {(int(bits) >> 20) * unit, (int(bits << 12) >> 20) * unit};
  }
};

// Outputs in the order of moe/sort.cuh. This is also the epilogue that writes them: see matmul/epilogues.cuh.
struct SortedOutputs {
  SharedExponentPair* pairs;
  const int* sorted_rows;  // each assignment's row
  i64 row_pairs;           // the pairs in a row, which holds all of the GEMM's tiles

  auto for_gemm(int row, int token) const {
    return [this, even = pairs + token * row_pairs + row / 2](const Patch& patch) mutable {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        store_if(patch.exists(i), reinterpret_cast<Words<1>*>(even + i * row_pairs),
                 {SharedExponentPair::round(patch.scaled(i)).bits});
      }
      even += CORE_MATRIX * row_pairs;
    };
  }

  // Returns an even column and the next.
  float2 at(i64 assignment, int column) const {
    return pairs[sorted_rows[assignment] * row_pairs + column / 2].widen();
  }
};

// Rows of f32, in the order of their assignments.
struct PlainOutputs {
  const float* rows;
  i64 width;

  float2 at(i64 assignment, int column) const {
    const float* row = rows + assignment * width;
    return {row[column], row[min(column + 1, int(width) - 1)]};
  }
};
