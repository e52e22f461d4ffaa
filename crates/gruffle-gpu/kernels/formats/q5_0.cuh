// Q5_0: 32 codes of 5 bits and a scale.
#pragma once

#include "weights/slab.cuh"

struct Q5_0 {
  static constexpr int WEIGHTS = 32;
  using Slab = CodedSlab<5, F16Scales<16>>;

  half d;
  u8 high_bits[4];
  u8 low_bits[16];

  int code(u32 i) const { return field<4, 16>(low_bits, i) | field<1, 1>(high_bits, i) << 4; }
  Group group(u32) const { return {.d = d}; }
};
