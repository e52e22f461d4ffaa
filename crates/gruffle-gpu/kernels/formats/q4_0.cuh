// Q4_0: 32 codes of 4 bits and a scale.
#pragma once

#include "weights/slab.cuh"

struct Q4_0 {
  static constexpr int WEIGHTS = 32;
  using Slab = CodedSlab<4, F16Scales<8>>;

  half d;
  u8 codes[16];

  int code(u32 i) const { return field<4, 16>(codes, i); }
  Group group(u32) const { return {.d = d}; }
};
