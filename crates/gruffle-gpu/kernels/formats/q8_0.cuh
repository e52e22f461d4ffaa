// Q8_0: 32 signed bytes and a scale.
#pragma once

#include "weights/slab.cuh"

struct Q8_0 {
  static constexpr int WEIGHTS = 32;
  using Slab = CodedSlab<8, F16Scales<128>>;

  half d;
  i8 values[32];

  int code(u32 i) const { return values[i] + 128; }
  Group group(u32) const { return {.d = d}; }
};
