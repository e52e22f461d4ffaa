// Unpacks a slab in registers to int8 with f32 scales and offsets, for the tiers that multiply integers.
#pragma once

#include "weights/slab.cuh"

// The magic number for int-to-float conversion: adding an integer of magnitude below 2^22 to its bits adds
// that integer to the float. A dot product that starts from these bits needs no conversion instruction, which
// is slow before sm_86.
constexpr float MAGIC_FLOAT = 0x1.8p23f;
constexpr int MAGIC_BITS = 0x4b400000;

// An int8 k-step is 32 columns. It is two core matrices deep, and has one or two groups.
constexpr int INT8_K_STEPS = BLOCK_K / LANE_COLUMNS;

template <class Slab>
class AsInt8 {
 public:
  static constexpr int GROUPS = Slab::GROUPS;
  static constexpr bool HAS_OFFSETS = Slab::ZERO != Slab::Codes::MIDDLE;

  // weight = int8 * scale + offset, by [row][group]. Lane 4g + t has the values for k-step t.
  float scales[2][GROUPS], offsets[2][GROUPS];

  explicit AsInt8(const Slab& slab) : codes_{slab.row(0), slab.row(1)} {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) {
      const Group g = slab.group(i % 2, i / 2);
      const float group_scale = g.d * g.scale;
      scales[i % 2][i / 2] = group_scale * (Slab::Codes::UNIT / Slab::BOOST);
      offsets[i % 2][i / 2] =
          (group_scale * (Slab::Codes::MIDDLE - Slab::ZERO) - g.dmin * g.min) / Slab::BOOST;
    }
  }

  u32 bytes(int row, int core_matrix) const { return codes_[row][core_matrix]; }

  // Registers cannot be indexed, so a k-step that is not a constant costs a select among all four.
  __forceinline__ Fragment fragment(int k_step) const {
    Fragment chosen;
#pragma unroll
    for (int i = 0; i < INT8_K_STEPS; ++i) {
      if (i == 0 || i == k_step)
        chosen = {bytes(0, 2 * i), bytes(1, 2 * i), bytes(0, 2 * i + 1), bytes(1, 2 * i + 1)};
    }
    return chosen;
  }

 private:
  typename Slab::Codes codes_[2];
};
