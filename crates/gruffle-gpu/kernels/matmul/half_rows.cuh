// The source and the epilogue of a standalone matmul whose caller has rows of f16 or bf16.
//
// A type converts between two floats and a word with two of its numbers, the first in the low bits.
#pragma once

#include "matmul/epilogues.cuh"
#include "matmul/sources.cuh"

struct F16Pairs {
  static float2 widen(u32 pair) { return {half2{pair}[0], half2{pair}[1]}; }
  static u32 round(float2 x) { return half2::round(x.x, x.y).bits; }
};

struct BF16Pairs {
  static float2 widen(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }
  static u32 round(float2 x) { return round_high(x.x) >> 16 | (round_high(x.y) & 0xffff0000); }

 private:
  // Rounds to the nearest even in the high half. The carry would turn some NaNs into zeros.
  static u32 round_high(float x) {
    const u32 bits = __float_as_uint(x);
    return x == x ? bits + 0x7fff + (bits >> 16 & 1) : ~0u;
  }
};

template <class Pairs>
struct HalfRows : ElementwiseSource {
  const u16* x;

  static constexpr int LOADS = 1;

  SourceVector at(Cursor cursor, Factors) const {
    const u16* from = x + cursor.row_start + cursor.column;
    const Words<2> four = cursor.exists ? *reinterpret_cast<const Words<2>*>(from) : Words<2>{};
    const float2 low = Pairs::widen(four.at[0]), high = Pairs::widen(four.at[1]);
    const float4 values = {low.x, low.y, high.x, high.y};
    return {values, dot(values, values)};
  }
};

// Adds any bias in f32, and then rounds once.
template <class Pairs, bool EVEN_WIDTH>
struct ToHalfRows {
  u16* rows;
  i64 width;
  const float* biases;  // null without a bias

  auto for_gemv(int row, int token) const {
    return [=, this, bias = biases_at(row)](float2 acc) {
      put(rows + token * width + row, row, acc, bias, true);
    };
  }

  auto for_gemm(int row, int token) const {
    return [=, this, bias = biases_at(row), even = rows + token * width + row](const Patch& patch) mutable {
      put(even, row, patch.scaled(0), bias, patch.exists(0));
      put(even + width, row, patch.scaled(1), bias, patch.exists(1));
      even += CORE_MATRIX * width;
    };
  }

 private:
  float2 biases_at(int row) const {
    const int last = int(width) - 1;
    return biases ? float2{biases[min(row, last)], biases[min(row + 1, last)]} : float2{};
  }

  void put(u16* to, int row, float2 acc, float2 bias, bool exists) const {
    const u32 pair = Pairs::round({acc.x + bias.x, acc.y + bias.y});
    if constexpr (EVEN_WIDTH) {
      store_if(exists && row < int(width), reinterpret_cast<Words<1>*>(to), {pair});
    } else {
      if (exists && row < int(width)) to[0] = pair;
      if (exists && row + 1 < int(width)) to[1] = pair >> 16;
    }
  }
};
