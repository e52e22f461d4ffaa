// The ways in which a slab holds its groups' scales: as compactly as the file, and quick to widen.
//
// Each has
//   ZERO    the code of a zero weight
//   GROUPS  how many a lane's 32 columns span
//   BYTES   for the whole slab
//   store   which takes the lane's groups by [row][group], with d and dmin scaled to fit f16
//   load    which gives a Line for one of the lane's groups
#pragma once

#include "arch/mma.cuh"
#include "weights/file.cuh"

// weight = code * 2^-24 * slope + base, for each of the lane's two rows.
struct Line {
  half2 slope, base;

  template <int ZERO>
  static Line through(half2 slope) {
    return {slope, slope * half2::both(0x8000 | ZERO)};
  }
};

template <class T>
inline T& item(u8* bytes, int index) {
  return reinterpret_cast<T*>(bytes)[index];
}

template <class T>
inline T item(const u8* bytes, int index) {
  return reinterpret_cast<const T*>(bytes)[index];
}

// Two integers below 1024, less BIAS. From 1024 on, an f16 counts in ones.
template <int BIAS = 0>
inline half2 integers(u32 pair) {
  return half2{pair | half2::both(0x6400).bits} - half2::both(0x6400 + BIAS);
}

template <int GROUPS>
inline half2 round_d(const Group (&groups)[2][GROUPS]) {
  return half2::round(groups[0][0].d, groups[1][0].d);
}

// An f16 scale for each 32 weights.
template <int ZERO_CODE>
struct PlainScales {
  static constexpr int ZERO = ZERO_CODE, GROUPS = 1, BYTES = LANES * 4;

  static void store(u8* bytes, const Group (&groups)[2][1]) {
    item<half2>(bytes, lane_index()) = round_d(groups);
  }

  static Line load(const u8* bytes, int) { return Line::through<ZERO>(item<half2>(bytes, lane_index())); }
};

// An f16 scale and an f16 offset for each 32 weights.
struct OffsetScales {
  static constexpr int ZERO = 0, GROUPS = 1, BYTES = LANES * 8;

  static void store(u8* bytes, const Group (&groups)[2][1]) {
    const half2 base = half2::round(groups[0][0].dmin * -0x1p-24f, groups[1][0].dmin * -0x1p-24f);
    item<Words<2>>(bytes, lane_index()) = {round_d(groups).bits, base.bits};
  }

  static Line load(const u8* bytes, int) {
    const auto words = item<Words<2>>(bytes, lane_index());
    return {{words.at[0]}, {words.at[1]}};
  }
};

// The d and dmin that the four lanes of a row share.
struct RowFactors {
  static constexpr int BYTES = CORE * 8;

  template <int GROUPS>
  static void store(u8* bytes, const Group (&groups)[2][GROUPS]) {
    const half2 minus_dmin = half2::round(-groups[0][0].dmin, -groups[1][0].dmin);
    if (quad_lane() == 0) item<Words<2>>(bytes, core_row()) = {round_d(groups).bits, minus_dmin.bits};
  }

  static Line times(const u8* bytes, u32 scales, u32 mins) {
    const auto factors = item<Words<2>>(bytes, core_row());
    return {half2{factors.at[0]} * integers(scales), half2{factors.at[1]} * half2{mins}};
  }
};

// A scale and a min of 6 bits for each 32 weights. A lane's 24 bits come as 16 and 8.
struct SixBitScales {
  static constexpr int ZERO = 0, GROUPS = 1, BYTES = RowFactors::BYTES + LANES * 3;

  static void store(u8* bytes, const Group (&groups)[2][1]) {
    const u32 bits =
        groups[0][0].scale | groups[0][0].min << 6 | groups[1][0].scale << 12 | groups[1][0].min << 18;
    RowFactors::store(bytes, groups);
    item<u16>(bytes + LOW, lane_index()) = bits;
    item<u8>(bytes + HIGH, lane_index()) = bits >> 16;
  }

  static Line load(const u8* bytes, int) {
    const u32 low = item<u16>(bytes + LOW, lane_index()), high = item<u8>(bytes + HIGH, lane_index());
    const u32 rows = __byte_perm(low, (low << 4) + (high << 20), 0x7610);
    return RowFactors::times(bytes, rows & 0x003f003f, rows >> 6 & 0x003f003f);
  }

 private:
  static constexpr int LOW = RowFactors::BYTES, HIGH = LOW + LANES * 2;
};

// A scale and a min of 4 bits for each 16 weights.
struct NibbleScales {
  static constexpr int ZERO = 0, GROUPS = 2, BYTES = RowFactors::BYTES + LANES * 4;

  static void store(u8* bytes, const Group (&groups)[2][2]) {
    const auto byte = [&](int row, int group) {
      return groups[row][group].scale | groups[row][group].min << 4;
    };
    RowFactors::store(bytes, groups);
    item<u32>(bytes + RowFactors::BYTES, lane_index()) =
        byte(0, 0) | byte(0, 1) << 8 | byte(1, 0) << 16 | byte(1, 1) << 24;
  }

  static Line load(const u8* bytes, int group) {
    const u32 rows = item<u32>(bytes + RowFactors::BYTES, lane_index()) >> (8 * group);
    return RowFactors::times(bytes, rows & 0x000f000f, rows >> 4 & 0x000f000f);
  }
};

// A signed byte for each 16 weights, under a d that the four lanes of a row share.
template <int ZERO_CODE>
struct ByteScales {
  static constexpr int ZERO = ZERO_CODE, GROUPS = 2, BYTES = LANES * 4 + CORE * 4;

  static void store(u8* bytes, const Group (&groups)[2][2]) {
    const auto byte = [&](int row, int group) { return u32(groups[row][group].scale + 128); };
    item<u32>(bytes, lane_index()) = byte(0, 0) | byte(0, 1) << 8 | byte(1, 0) << 16 | byte(1, 1) << 24;
    if (quad_lane() == 0) item<half2>(bytes + LANES * 4, core_row()) = round_d(groups);
  }

  static Line load(const u8* bytes, int group) {
    const half2 scales = integers<128>(item<u32>(bytes, lane_index()) >> (8 * group) & 0x00ff00ff);
    return Line::through<ZERO>(item<half2>(bytes + LANES * 4, core_row()) * scales);
  }
};
