// BF16: the upper half of an f32. Under each row's scale, f16 holds all but its tiniest values exactly.
#pragma once

#include "weights/slab.cuh"

struct BF16 {
  static constexpr int WEIGHTS = 1;
  using Slab = HalfSlab;

  u16 bits;

  float value() const { return __uint_as_float(u32(bits) << 16); }
};
