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
  u64 frequency, long_frequency;  // in units of 2^-64 revolutions for each position
  float magnitude;

  // Sequences of both of LongRoPE's kinds share a step, so each token picks its frequency.
  Angle at(u32 rope_position) const {
    const u32 position = rope_position & ~u32(LONG_ROPE_BIT);
    // A choice between the two members would make AMD's compiler keep them in scratch memory.
    const u32 short_fraction = frequency * position >> 32, long_fraction = long_frequency * position >> 32;
    const u32 fraction = position == rope_position ? short_fraction : long_fraction;
    const float radians = (__uint_as_float(0x3f800000 | fraction >> 9) - 1.0f) * 6.28318531f;
    return {magnitude * __cosf(radians), magnitude * __sinf(radians)};
  }
};

struct Rope {
  const u64* frequencies;
  const u64* long_frequencies;  // the same table, unless the model has LongRoPE
  int pairs;
  float magnitude;

  // Pairs from `pairs` on are not rotated, as partial RoPE requires.
  Rotation rotation(int pair) const {
    return pair < pairs ? Rotation{__ldg(frequencies + pair), __ldg(long_frequencies + pair), magnitude}
                        : Rotation{0, 0, 1.0f};
  }
};
