// Q5_K: 8 groups of 32 codes of 5 bits, each group with a scale and a min of 6 bits.
#pragma once

#include "weights/slab.cuh"

struct Q5_K {
  static constexpr int WEIGHTS = 256;
  using Slab = CodedSlab<5, SixBitScales>;

  half d, dmin;
  SixBitGroups groups;
  u8 high_bits[32];
  u8 low_bits[128];

  int code(u32 i) const { return field<4, 32>(low_bits, i) | field<1, 32>(high_bits, i) << 4; }
  Group group(u32 i) const { return groups.group(d, dmin, i / 32); }
};
