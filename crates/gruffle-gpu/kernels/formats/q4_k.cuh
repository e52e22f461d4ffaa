// Q4_K: 8 groups of 32 codes of 4 bits, each group with a scale and a min of 6 bits.
#pragma once

#include "weights/slab.cuh"

struct Q4_K {
  static constexpr int WEIGHTS = 256;
  using Slab = CodedSlab<4, SixBitScales>;

  half d, dmin;
  SixBitGroups groups;
  u8 codes[128];

  int code(u32 i) const { return field<4, 32>(codes, i); }
  Group group(u32 i) const { return groups.group(d, dmin, i / 32); }
};
