// BF16: the upper half of an f32. It is resident as f16 with a scale for each row, which is exact for all but
// a row's tiniest values.
#pragma once

#include "weights/slab.cuh"

struct BF16 {
  static constexpr int WEIGHTS = 1;
  using Slab = F16Slab;

  u16 bits;

  float value() const { return __uint_as_float(u32(bits) << 16); }
};
