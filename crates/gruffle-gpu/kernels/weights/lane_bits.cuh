// A bit string for each lane of a crew, padded only to whole bytes.
//
// Each string is cut into pieces of 16 bytes, and its remainder into pieces of 8, 4, 2 and 1. The lanes'
// pieces are interleaved, so loads are coalesced and free of bank conflicts.
#pragma once

#include "arch/fragment.cuh"

template <int BITS>
class LaneBits {
 public:
  static constexpr int LANE_BYTES = ceil_div(BITS, 8), BYTES = CREW * LANE_BYTES;

  // Only loads, and computes nothing, so that a kernel can prefetch without stalling.
  static LaneBits load(const u8* bytes) {
    LaneBits bits;
#pragma unroll
    for (int at = 0; at < start(8); at += 16) bits.load_piece<4>(bytes, at);
    if constexpr (LANE_BYTES & 8) bits.load_piece<2>(bytes, start(8));
    if constexpr (LANE_BYTES & 4) bits.load_piece<1>(bytes, start(4));
    if constexpr (LANE_BYTES & 2) bits.words_[WHOLE_WORDS] = item<u16>(bytes + CREW * start(2), crew_lane());
    if constexpr (LANE_BYTES & 1) bits.last_byte_ = item<u8>(bytes + CREW * start(1), crew_lane());
    return bits;
  }

  void store(u8* bytes) const {
#pragma unroll
    for (int at = 0; at < start(8); at += 16) store_piece<4>(bytes, at);
    if constexpr (LANE_BYTES & 8) store_piece<2>(bytes, start(8));
    if constexpr (LANE_BYTES & 4) store_piece<1>(bytes, start(4));
    if constexpr (LANE_BYTES & 2) item<u16>(bytes + CREW * start(2), crew_lane()) = word(WHOLE_WORDS);
    if constexpr (LANE_BYTES & 1) item<u8>(bytes + CREW * start(1), crew_lane()) = get(8 * start(1), 8);
  }

  // Returns `count` bits from bit `at` on. Registers cannot be indexed, so `at` must be known at compile
  // time.
  u32 get(int at, int count) const {
    u32 bits = word(at / 32) >> at % 32;
    if (at % 32 + count > 32) bits |= word(at / 32 + 1) << (32 - at % 32);
    return bits & ~0u >> (32 - count);
  }

  // Writes `count` bits from bit `at` on, where the string must still be zero.
  void put(int at, int count, u32 bits) {
    bits &= ~0u >> (32 - count);
    words_[at / 32] |= bits << at % 32;
    if (at % 32 + count > 32) words_[at / 32 + 1] |= bits >> (32 - at % 32);
  }

 private:
  static constexpr int WHOLE_WORDS = LANE_BYTES / 4;

  // Returns the first byte of the piece of `size` bytes, which is 8, 4, 2 or 1.
  static constexpr int start(int size) { return LANE_BYTES & -2 * size; }

  u32 word(int index) const {
    return index < WHOLE_WORDS ? words_[index] : words_[WHOLE_WORDS] | last_byte_ << start(1) % 4 * 8;
  }

  template <int N>
  void load_piece(const u8* bytes, int at) {
    const auto piece = item<Words<N>>(bytes + CREW * at, crew_lane());
#pragma unroll
    for (int i = 0; i < N; ++i) words_[at / 4 + i] = piece.at[i];
  }

  template <int N>
  void store_piece(u8* bytes, int at) const {
    Words<N> piece;
#pragma unroll
    for (int i = 0; i < N; ++i) piece.at[i] = words_[at / 4 + i];
    item<Words<N>>(bytes + CREW * at, crew_lane()) = piece;
  }

  u32 words_[WHOLE_WORDS + 1] = {};
  u32 last_byte_ = 0;
};
