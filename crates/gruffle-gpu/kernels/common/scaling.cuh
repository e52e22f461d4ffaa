// Power-of-two scaling, which brings numbers of any size into the range of f16 without rounding them.
#pragma once

#include "arch/prelude.cuh"

// A power of two and its reciprocal.
struct Scaling {
  float apply, undo;

  // Returns the scaling that takes `bound`, which must not be negative, to between 2^14 and 2^15.
  static Scaling to_fit(float bound) {
    const u32 exponent = max(__float_as_uint(bound) >> 23 & 0xff, 15u);
    return {__uint_as_float((254 + 14 - exponent) << 23), __uint_as_float((exponent - 14) << 23)};
  }
};
