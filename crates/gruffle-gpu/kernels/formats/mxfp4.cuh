// MXFP4: 32 E2M1 floats and an E8M0 scale. The codebook doubles the levels to make them integers, so the
// scale is halved.
#pragma once

#include "weights/fp4_codes.cuh"
#include "weights/indexed_slab.cuh"

struct MXFP4 {
  static constexpr int WEIGHTS = 32;
  using Slab = IndexedSlab<Fp4Codes<MXFP4_BOOK>, PowerScale>;

  u8 exponent;
  u8 codes[16];

  int code(u32 i) const { return field<4, 16>(codes, i); }
  Group group(u32) const {
    return {.d = __uint_as_float(exponent < 2 ? 1 << (21 + exponent) : (exponent - 1) << 23)};
  }
};
