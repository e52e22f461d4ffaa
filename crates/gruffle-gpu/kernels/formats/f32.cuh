// F32: the matmuls round it to f16, under each row's scale.
#pragma once

#include "weights/slab.cuh"

struct F32 {
  static constexpr int WEIGHTS = 1;
  using Slab = HalfSlab;

  float number;

  float value() const { return number; }
};
