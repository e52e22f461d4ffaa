// The resident layout of weights: a Marlin-style repack into MMA fragment order, which serves every batch
// size.
//
// A matrix is a sequence of strips of 16 rows, and a strip is a sequence of slabs, one for each K block of
// 128 columns. One crew turns a slab into A fragments. Lane 4g + t has a quarter of rows 2g and 2g + 1:
//
//   - A lane has the scales of columns 32t to 32t + 31, so each scale is converted by one lane alone.
//   - A lane's rows are neighbours, so a rotary pair, or a gate and its up, meet in one thread's
//     accumulators.
//   - The lanes' words are interleaved in units of 16 bytes, so loads are coalesced and free of bank
//     conflicts.
//
// Each row is scaled by a power of two to suit f16. Which codes a lane has, and how they are packed, depends
// on the type that the tier multiplies: see weights/as_f16.cuh and weights/as_int8.cuh.
#pragma once

#include "weights/f16_codes.cuh"
#include "weights/int8_codes.cuh"
#include "weights/scales.cuh"

constexpr int LANE_COLUMNS = BLOCK_K / 4;
constexpr int F16_K_STEPS = BLOCK_K / MMA_K;
static_assert(STRIP == 2 * CORE_MATRIX && LANE_COLUMNS == 32);

// A quantized slab's scales are stored times this, besides the row's factor. It cancels the 2^-24 of a code
// that is read as a subnormal f16.
constexpr float SCALE_BOOST = 0x1p24f;

// Returns the first column of one of this lane's groups.
template <int GROUPS>
inline int group_start(int first_column, int group) {
  return first_column + quad_lane() * LANE_COLUMNS + group * (LANE_COLUMNS / GROUPS);
}

// Returns the largest magnitude of d * scale, d or dmin among this lane's groups.
template <int GROUPS>
inline float largest_factor(const auto& row, int first_column) {
  float largest = 0;
  for (int group = 0; group < GROUPS; ++group) {
    const Group g = row.group(group_start<GROUPS>(first_column, group));
    largest = fmaxf(largest, fmaxf(fabsf(g.d) * max(abs(g.scale), 1), fabsf(g.dmin)));
  }
  return largest;
}

// A slab of quantized weights, which keeps all the bits of the file's codes and scales.
template <int BITS, class Scales>
struct CodedSlab {
  using Codes = Either<F16_ACTIVATIONS, F16Codes<BITS>, Int8Codes<BITS>>;
  static constexpr int CODE_BYTES = STRIP * BLOCK_K * BITS / 8;
  static constexpr int BYTES = CODE_BYTES + Scales::BYTES;
  static constexpr int ZERO = Scales::ZERO;
  static constexpr int GROUPS = Scales::GROUPS;
  static constexpr bool IS_CODED = true, IS_INDEXED = false;
  static constexpr float BOOST = SCALE_BOOST;

  Codes codes[2];
  Scales scales;

  CodedSlab() = default;

  explicit CodedSlab(const u8* slab) {
#pragma unroll
    for (int i = 0; i < WIDE_LOADS; ++i) deinterleave(item<Words<4>>(slab, i * CREW + crew_lane()), 4 * i);
    if constexpr (BITS % 2)
      deinterleave(item<Words<2>>(slab + WIDE_LOADS * CREW * 16, crew_lane()), 4 * WIDE_LOADS);
    scales = Scales::load(slab + CODE_BYTES);
  }

  const Codes& row(int row) const { return codes[row]; }
  Group group(int row, int group) const { return scales.group(row, group); }

  // Returns the largest f16 that this lane's part of a row would need, were the row not scaled.
  static float bound(const auto& row, int first_column) {
    return largest_factor<GROUPS>(row, first_column) * BOOST;
  }

  template <class Row>
  static void store(u8* slab, const Row (&rows)[2], const float (&factors)[2], int first_column) {
    Codes codes[2];
    Group groups[2][GROUPS];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      codes[row] = Codes::of(rows[row], first_column);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        Group& g = groups[row][group] = rows[row].group(group_start<GROUPS>(first_column, group));
        g.d = g.d * BOOST * factors[row];
        g.dmin = g.dmin * BOOST * factors[row];
      }
    }
    const auto word = [&](int index) { return codes[index % 2].words[index / 2]; };
#pragma unroll
    for (int i = 0; i < 4 * WIDE_LOADS; i += 4) {
      item<Words<4>>(slab, i / 4 * CREW + crew_lane()) = {word(i), word(i + 1), word(i + 2), word(i + 3)};
    }
    if constexpr (BITS % 2) {
      item<Words<2>>(slab + WIDE_LOADS * CREW * 16, crew_lane()) = {word(4 * WIDE_LOADS),
                                                                    word(4 * WIDE_LOADS + 1)};
    }
    Scales::store(slab + CODE_BYTES, groups);
  }

 private:
  static constexpr int WIDE_LOADS = BITS / 2;  // a lane's 16-byte loads; an odd BITS adds one of 8 bytes

  // The two rows' words alternate.
  template <int N>
  void deinterleave(Words<N> words, int first) {
#pragma unroll
    for (int i = 0; i < N; ++i) codes[i % 2].words[(first + i) / 2] = words.at[i];
  }
};

// A slab of float weights, as ready A fragments of f16. K-step s takes columns 32t + 4s to 32t + 4s + 3 from
// lane 4g + t, so the activations are permuted to match: see common/f16_activations.cuh.
class F16Slab {
 public:
  static constexpr int BYTES = STRIP * BLOCK_K * sizeof(half);
  static constexpr bool IS_CODED = false, IS_INDEXED = false;

  F16Slab() = default;

  // The whole slab would take too many registers, so each fragment is read when it is needed.
  explicit F16Slab(const u8* slab) : slab_(slab) {}

  Fragment fragment(int k_step) const {
    const auto words = item<Words<4>>(slab_, k_step * CREW + crew_lane());
    return {words.at[0], words.at[1], words.at[2], words.at[3]};
  }

  static float bound(const auto& row, int first_column) {
    float largest = 0;
    for (int i = 0; i < LANE_COLUMNS; ++i) {
      largest = fmaxf(largest, fabsf(row.weight(first_column + quad_lane() * LANE_COLUMNS + i)));
    }
    return largest;
  }

  template <class Row>
  static void store(u8* slab, const Row (&rows)[2], const float (&factors)[2], int first_column) {
    const auto pair = [&](int row, int first) {
      return half2::round(rows[row].weight(first) * factors[row], rows[row].weight(first + 1) * factors[row])
          .bits;
    };
    for (int k_step = 0; k_step < F16_K_STEPS; ++k_step) {
      const int first = first_column + quad_lane() * LANE_COLUMNS + 4 * k_step;
      item<Words<4>>(slab, k_step * CREW + crew_lane()) = {pair(0, first), pair(1, first), pair(0, first + 2),
                                                           pair(1, first + 2)};
    }
  }

 private:
  const u8* slab_;
};
