// The resident layout of weights, which serves every batch size.
//
// A matrix is strips of 16 rows, one after another, and a strip is slabs of 128 columns. A slab is what one
// warp turns into eight left operands of `mma`. Lane 4g + t owns rows 2g and 2g + 1, columns 32t to 32t + 31:
//
//   - Its columns are one group of the file's, so it widens each scale once and no other lane repeats that.
//   - Its rows are neighbours, so a rotary pair, or a gate and its up, meet in one thread's sums.
//   - Lanes' words are interleaved in 16 bytes, so no load has a bank conflict.
//
// The tensor cores take the lane's columns four at a time, which is not the order of the file. Activations
// are stored in the same order: see matmul/operand.cuh. Each row is scaled by a power of two to suit f16.
#pragma once

#include "weights/codes.cuh"
#include "weights/scales.cuh"

constexpr int LANE_COLUMNS = CHUNK / 4;
constexpr int SLAB_STEPS = CHUNK / MMA_DEPTH;
static_assert(LANES == 32 && STRIP == 16 && LANE_COLUMNS == 32);

// Quantized weights: the codes and the scales of the file, bit for bit.
template <int BITS, class Scales>
class CodedSlab {
  static constexpr int CODE_BYTES = STRIP * CHUNK * BITS / 8;
  static constexpr int QUADS = BITS / 2;  // of a lane's words; an odd BITS leaves two more
  static constexpr int GROUP_COLUMNS = LANE_COLUMNS / Scales::GROUPS;

 public:
  static constexpr int BYTES = CODE_BYTES + Scales::BYTES;
  static constexpr int ZERO = Scales::ZERO;

  explicit CodedSlab(const u8* slab) {
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad)
      take(item<Words<4>>(slab, quad * LANES + lane_index()), 4 * quad);
    if (BITS % 2) take(item<Words<2>>(slab + QUADS * LANES * 16, lane_index()), 4 * QUADS);
#pragma unroll
    for (int group = 0; group < Scales::GROUPS; ++group)
      lines_[group] = Scales::load(slab + CODE_BYTES, group);
  }

  Fragment fragment(int step) const {
    return {weights(0, 2 * step), weights(1, 2 * step), weights(0, 2 * step + 1), weights(1, 2 * step + 1)};
  }

  // The largest f16 that this lane's part of a row would need, were the row not scaled.
  static float bound(const auto& row, int column) {
    float largest = 0;
    for (int group = 0; group < Scales::GROUPS; ++group) {
      const Group g = row.group(column + group * GROUP_COLUMNS);
      largest = fmaxf(largest, fmaxf(fabsf(g.d) * max(abs(g.scale), 1), fabsf(g.dmin)));
    }
    return largest * 0x1p24f;
  }

  template <class Row>
  static void store(u8* slab, const Row (&rows)[2], const float (&factors)[2], int column) {
    Codes<BITS> codes[2] = {};
    Group groups[2][Scales::GROUPS];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int pair = 0; pair < LANE_COLUMNS / 2; ++pair) {
        codes[row].insert(pair, rows[row].code(column + 2 * pair), rows[row].code(column + 2 * pair + 1));
      }
#pragma unroll
      for (int group = 0; group < Scales::GROUPS; ++group) {
        Group& g = groups[row][group] = rows[row].group(column + group * GROUP_COLUMNS);
        g.d = g.d * 0x1p24f * factors[row];
        g.dmin = g.dmin * 0x1p24f * factors[row];
      }
    }
    const auto word = [&](int index) { return codes[index % 2].words[index / 2]; };
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i += 4) {
      item<Words<4>>(slab, i / 4 * LANES + lane_index()) = {word(i), word(i + 1), word(i + 2), word(i + 3)};
    }
    if constexpr (BITS % 2) {
      item<Words<2>>(slab + QUADS * LANES * 16, lane_index()) = {word(4 * QUADS), word(4 * QUADS + 1)};
    }
    Scales::store(slab + CODE_BYTES, groups);
  }

 private:
  // The two rows' words alternate.
  template <int N>
  void take(Words<N> words, int first) {
#pragma unroll
    for (int i = 0; i < N; ++i) codes_[i % 2].words[(first + i) / 2] = words.at[i];
  }

  half2 weights(int row, int pair) const {
    const Line line = lines_[2 * pair / GROUP_COLUMNS];
    const int exponent = Codes<BITS>::exponent(pair);
    const half2 slope = exponent ? line.slope * half2::both((15 - exponent) << 10) : line.slope;
    return multiply_add(codes_[row][pair], slope.twice(row), line.base.twice(row));
  }

  Codes<BITS> codes_[2];
  Line lines_[Scales::GROUPS];
};

// Floats, as ready operands.
class HalfSlab {
 public:
  static constexpr int BYTES = STRIP * CHUNK * sizeof(half);

  // The whole slab would take too many registers, so each fragment is read when it is needed.
  explicit HalfSlab(const u8* slab) : slab_(slab) {}

  Fragment fragment(int step) const {
    const auto words = item<Words<4>>(slab_, step * LANES + lane_index());
    return {{{words.at[0]}, {words.at[1]}, {words.at[2]}, {words.at[3]}}};
  }

  static float bound(const auto& row, int column) {
    float largest = 0;
    for (int i = 0; i < LANE_COLUMNS; ++i) largest = fmaxf(largest, fabsf(row.weight(column + i)));
    return largest;
  }

  template <class Row>
  static void store(u8* slab, const Row (&rows)[2], const float (&factors)[2], int column) {
    const auto pair = [&](int row, int first) {
      return half2::round(rows[row].weight(first) * factors[row], rows[row].weight(first + 1) * factors[row])
          .bits;
    };
    for (int step = 0; step < SLAB_STEPS; ++step) {
      const int first = column + 4 * step;
      item<Words<4>>(slab, step * LANES + lane_index()) = {pair(0, first), pair(1, first), pair(0, first + 2),
                                                           pair(1, first + 2)};
    }
  }

 private:
  const u8* slab_;
};
