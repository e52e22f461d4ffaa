// Bringing numbers of any size into the range of f16, without rounding them.
#pragma once

#include "arch/prelude.cuh"

// Two powers of two whose product is one.
struct Scaling {
  float apply, undo;

  // Takes `bound`, which is not negative, to between 2^14 and 2^15.
  static Scaling to_fit(float bound) {
    const u32 exponent = max(__float_as_uint(bound) >> 23 & 0xff, 15u);
    return {__uint_as_float((254 + 14 - exponent) << 23), __uint_as_float((exponent - 14) << 23)};
  }
};
