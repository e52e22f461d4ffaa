// Rotary position embedding (RoPE).
//
// Angles are fixed-point fractions of a revolution, so whole revolutions drop out exactly, at any position.
// In f32 the angle at position 100,000 would be up to 0.004 radians off.
#pragma once

#include "arch/prelude.cuh"

struct Angle {
  float cos, sin;

  float2 rotate(float2 pair) const { return {pair.x * cos - pair.y * sin, pair.x * sin + pair.y * cos}; }
};

// The RoPE parameters of one pair of a head's elements.
struct Rotation {
  u64 frequency;  // in units of 2^-64 revolutions for each position
  float magnitude;

  Angle at(int position) const {
    const u32 fraction = frequency * u32(position) >> 32;
    const float radians = (__uint_as_float(0x3f800000 | fraction >> 9) - 1.0f) * 6.28318531f;
    return {magnitude * __cosf(radians), magnitude * __sinf(radians)};
  }
};

struct Rope {
  const u64* frequencies;
  int pairs;
  float magnitude;

  // Pairs from `pairs` on are not rotated, as partial RoPE requires.
  Rotation rotation(int pair) const {
    return pair < pairs ? Rotation{__ldg(frequencies + pair), magnitude} : Rotation{0, 1.0f};
  }
};
