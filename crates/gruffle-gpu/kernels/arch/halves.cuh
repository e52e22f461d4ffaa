// Arithmetic in f16, which only the tiers with tensor cores do quickly.
#pragma once

#include "arch/prelude.cuh"
#include "platform/tensor.cuh"

inline half2 operator-(half2 a, half2 b) { return {sub_f16x2(a.bits, b.bits)}; }
inline half2 operator*(half2 a, half2 b) { return {mul_f16x2(a.bits, b.bits)}; }

// The low or the high bytes of two cells, less 128, times their scales.
inline half2 decode(u32 cells, int byte, half2 scales) {
  // In the mantissa of 1024, a byte adds itself.
  const half2 raised = {__byte_perm(0x64646464, cells, byte ? 0x0705 : 0x0604)};
  return (raised - half2::both(0x6400 + 128)) * scales;
}
