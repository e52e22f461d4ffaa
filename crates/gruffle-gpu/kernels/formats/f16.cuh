// F16: it is resident as f16, with a power-of-two scale for each row.
#pragma once

#include "weights/slab.cuh"

struct F16 {
  static constexpr int WEIGHTS = 1;
  using Slab = F16Slab;

  half number;

  float value() const { return number; }
};
