// F32: the repack rounds it to f16, with a power-of-two scale for each row.
#pragma once

#include "weights/slab.cuh"

struct F32 {
  static constexpr int WEIGHTS = 1;
  using Slab = F16Slab;

  float number;

  float value() const { return number; }
};
