// F16: resident as it is, under each row's scale.
#pragma once

#include "weights/slab.cuh"

struct F16 {
  static constexpr int WEIGHTS = 1;
  using Slab = HalfSlab;

  half number;

  float value() const { return number; }
};
