// Rotary position embedding.
//
// Angles are fixed-point turns, so whole turns drop out exactly, at any position. In f32 the angle at
// position 100,000 would be up to 0.004 radians off.
#pragma once

#include "arch/prelude.cuh"

struct Angle {
  float cos, sin;

  float2 turn(float2 pair) const { return {pair.x * cos - pair.y * sin, pair.x * sin + pair.y * cos}; }
};

// How one pair turns.
struct Rotation {
  u64 frequency;  // in 2^-64 turns for each position
  float magnitude;

  Angle at(int position) const {
    const u32 turns = frequency * u32(position) >> 32;
    const float radians = (__uint_as_float(0x3f800000 | turns >> 9) - 1.0f) * 6.28318531f;
    return {magnitude * __cosf(radians), magnitude * __sinf(radians)};
  }
};

struct Rope {
  const u64* frequencies;
  int pairs;
  float magnitude;

  // Pairs beyond the last stand still.
  Rotation rotation(int pair) const {
    return pair < pairs ? Rotation{__ldg(frequencies + pair), magnitude} : Rotation{0, 1.0f};
  }
};
