// Q6_K: 16 groups of 16 codes of 6 bits, each group with a signed scale of 8 bits.
#pragma once

#include "weights/slab.cuh"

struct Q6_K {
  static constexpr int WEIGHTS = 256;
  using Slab = CodedSlab<6, ByteScales<32>>;

  u8 low_bits[128];
  u8 high_bits[64];
  i8 scales[16];
  half d;

  int code(u32 i) const { return field<4, 64>(low_bits, i) | field<2, 32>(high_bits, i) << 4; }
  Group group(u32 i) const { return {d, scales[i / 16]}; }
};
