// NVFP4: 4 groups of 16 E2M1 floats, each group with an E4M3 scale. The codebook doubles the levels to make
// them integers, so the scale is halved.
#pragma once

#include "weights/fp4_codes.cuh"
#include "weights/indexed_slab.cuh"

struct NVFP4 {
  static constexpr int WEIGHTS = 64;
  using Slab = IndexedSlab<Fp4Codes<NVFP4_BOOK>, HalfScale<16, 8, 7>>;

  u8 scales[4];
  u8 codes[32];

  int code(u32 i) const { return field<4, 8>(codes, i); }

  // Read as an f16, an E4M3 scale is 2^8 times too small. The NaN encoding, 0x7f, stands for zero.
  Group group(u32 i) const {
    const u8 scale = scales[i / 16];
    return {.d = scale == 0x7f ? 0 : widen_f16((scale & 0x7f) << 7) * 128};
  }
};
