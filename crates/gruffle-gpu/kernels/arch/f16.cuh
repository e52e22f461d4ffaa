// Packed f16 arithmetic, which only the tiers with tensor cores do quickly.
#pragma once

#include "arch/prelude.cuh"
#include "platform/tensor.cuh"

inline half2 operator-(half2 a, half2 b) { return {sub_f16x2(a.bits, b.bits)}; }
inline half2 operator*(half2 a, half2 b) { return {mul_f16x2(a.bits, b.bits)}; }

// Dequantizes the low (0) or the high (1) byte of each 16-bit half of a word, as (byte - 128) * scale.
inline half2 dequantize_q8(u32 codes, int byte, half2 scales) {
  // This is the magic-number conversion: with a byte as its mantissa, the f16 1024 becomes 1024 + byte.
  const half2 biased = {__byte_perm(0x64646464, codes, byte ? 0x0705 : 0x0604)};
  return (biased - half2::both(0x6400 + 128)) * scales;
}
