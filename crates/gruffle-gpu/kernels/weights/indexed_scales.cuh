// The layouts of a group's scale in an IndexedSlab. Each layout has:
//   GROUP   The number of weights that share the scale.
//   BITS    The number of bits that the scale takes.
//   HAS_D   Whether the scale is multiplied by a super-block's f16 d, which the four lanes of a row share.
//   pack    Takes a group, with d scaled to fit f16.
//   unpack  Returns the scale. Without HAS_D, the scale includes d.
#pragma once

#include "weights/file.cuh"

// An integer scale, whose value is FIRST + DISTANCE * bits.
template <int WEIGHTS, int WIDTH, int FIRST, int DISTANCE>
struct IntegerScale {
  static constexpr int GROUP = WEIGHTS, BITS = WIDTH;
  static constexpr bool HAS_D = true;

  static u32 pack(Group group) { return (group.scale - FIRST) / DISTANCE; }
  static float unpack(u32 bits) { return FIRST + DISTANCE * int(bits); }
};

template <int WEIGHTS, int WIDTH>
using OddScale = IntegerScale<WEIGHTS, WIDTH, 1, 2>;

// An f16 scale, of which WIDTH bits from bit LOWEST on are stored. Its other bits are zero.
template <int WEIGHTS, int WIDTH, int LOWEST>
struct HalfScale {
  static constexpr int GROUP = WEIGHTS, BITS = WIDTH;
  static constexpr bool HAS_D = false;

  static u32 pack(Group group) { return half2::round(group.d, 0).bits >> LOWEST; }
  static float unpack(u32 bits) { return widen_f16(bits << LOWEST); }
};

// A power-of-two scale (E8M0), stored as the exponent of an f32.
struct PowerScale {
  static constexpr int GROUP = 32, BITS = 8;
  static constexpr bool HAS_D = false;

  static u32 pack(Group group) { return __float_as_uint(group.d) >> 23; }
  static float unpack(u32 bits) { return __uint_as_float(bits << 23); }
};
