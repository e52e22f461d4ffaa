// Q3_K: 16 groups of 16 codes of 3 bits, each group with a signed scale of 6 bits.
#pragma once

#include "weights/slab.cuh"

struct Q3_K {
  static constexpr int WEIGHTS = 256;
  using Slab = CodedSlab<3, ByteScales<4>>;

  u8 high_bits[32];
  u8 low_bits[64];
  u8 scale_low_bits[8];
  u8 scale_high_bits[4];
  half d;

  int code(u32 i) const { return field<2, 32>(low_bits, i) | field<1, 32>(high_bits, i) << 2; }
  Group group(u32 i) const {
    return {d, (field<4, 8>(scale_low_bits, i / 16) | field<2, 4>(scale_high_bits, i / 16) << 4) - 32};
  }
};
