// Q2_K: 16 groups of 16 codes of 2 bits, each group with a scale and a min of 4 bits.
#pragma once

#include "weights/slab.cuh"

struct Q2_K {
  static constexpr int WEIGHTS = 256;
  using Slab = CodedSlab<2, NibbleScales>;

  u8 groups[16];
  u8 codes[64];
  half d, dmin;

  int code(u32 i) const { return field<2, 32>(codes, i); }
  Group group(u32 i) const { return {d, groups[i / 16] & 15, dmin, groups[i / 16] >> 4}; }
};
