// Radix keys: a map from floats to unsigned integers that keeps their order. Both zeros get the same key.
#pragma once

#include "arch/prelude.cuh"

inline u32 radix_key(float x) {
  const u32 bits = __float_as_uint(x + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

inline float from_radix_key(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }
