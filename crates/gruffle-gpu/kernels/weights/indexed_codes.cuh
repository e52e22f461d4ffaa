// The layouts of a lane's 32 codes of one row in an IndexedSlab, where codes are indices into a codebook. A
// quartet is 4 consecutive weights, and an octet is 8.
//
// The host generates a Book for each format, named like IQ4_NL_BOOK, with:
//   LEVELS        The number of levels: 8 or 16.
//   LOW, HIGH     The first eight levels and the others, as int8 multiples of UNIT.
// A Book with a grid (a vector quantizer's table) also has:
//   WIDTH         The number of codes in a grid entry.
//   INDEX_BITS    The width of an index into the grid.
//   entry(index)  An entry's codes, a nibble each.
//
// Each layout has:
//   BITS    The number of bits that it takes.
//   code    Returns the code of a weight in the file.
//   put     Packs the lane's part of the K block that begins at `first_column`.
//   octets  Unpacks the codes, a nibble each, in the order of the lane's quartets.
#pragma once

#include "common/reduce.cuh"
#include "weights/slab.cuh"

constexpr int LANE_QUARTETS = LANE_COLUMNS / 4, LANE_OCTETS = LANE_COLUMNS / 8;

// Returns the column of a K block at which one of this lane's quartets begins. The order is that of F16Codes
// or of Int8Codes, as the tier needs.
inline int quartet_start(int quartet) {
  return F16_ACTIVATIONS ? LANE_COLUMNS * quad_lane() + 4 * quartet : 16 * quartet + 4 * quad_lane();
}

// Holds each code as a nibble. The format must have `code(i)`.
template <class Codebook>
struct NibbleCodes {
  using Book = Codebook;
  static constexpr int BITS = 4 * LANE_COLUMNS;

  static u32 code(const auto& row, int column) { return row.code(column); }

  static void put(auto& bits, int at, const auto& row, int first_column) {
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; ++i)
      bits.put(at + 4 * i, 4, row.code(first_column + quartet_start(i / 4) + i % 4));
  }

  static Words<LANE_OCTETS> octets(const auto& bits, int at) {
    return {bits.get(at, 32), bits.get(at + 32, 32), bits.get(at + 64, 32), bits.get(at + 96, 32)};
  }
};

// Which weights have a sign bit. Each value is the number of sign bits for 32 weights.
enum class Signs { EACH = 32, ALL_BUT_THE_EIGHTH = 28, ONE_FOR_8 = 4, ONE_FOR_32 = 1 };

// Holds signs, and indices into a grid, which stays in the L1 cache. The format must have `index(i)` and
// `sign(i)`.
//
// A lane holds whole octets. On the int8 tiers two neighbouring lanes each need half of an octet, so they
// hold the octets in turn and exchange halves by a shuffle. Bit 4i + o of a lane's signs is the sign of
// weight i in its octet o.
template <class Codebook, Signs SIGNS>
struct GridCodes {
  using Book = Codebook;
  static constexpr int BITS = int(SIGNS) + LANE_COLUMNS / Book::WIDTH * Book::INDEX_BITS;

  static u32 code(const auto& row, u32 column) {
    return (Book::entry(row.index(column)) >> column % Book::WIDTH * 4 & 15) | row.sign(column) << SIGN_BIT;
  }

  static void put(auto& bits, int at, const auto& row, int first_column) {
    u32 signs = 0;
    for (int i = 0; i < int(SIGNS); ++i)
      signs |= u32(row.sign(first_column + octet_start(i % 4) + i / 4)) << i;
    // On every tier, a sign for 32 weights belongs to columns 32t to 32t + 31, like the lane's scale.
    if constexpr (SIGNS == Signs::ONE_FOR_32) signs = row.sign(first_column + LANE_COLUMNS * quad_lane());
    bits.put(at, int(SIGNS), signs);
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i += Book::WIDTH)
      bits.put(index_at(at, i), Book::INDEX_BITS, row.index(first_column + octet_start(i / 8) + i % 8));
  }

  // A whole warp must call this, because it may shuffle.
  static Words<LANE_OCTETS> octets(const auto& bits, int at) {
    const auto entry = [&](int weight) {
      return Book::entry(bits.get(index_at(at, weight), Book::INDEX_BITS));
    };
    const u32 signs = all_signs(bits.get(at, int(SIGNS)));
    Words<LANE_OCTETS> octets;
#pragma unroll
    for (int i = 0; i < LANE_OCTETS; ++i) {
      u32 codes = Book::WIDTH == 8 ? entry(8 * i) : entry(8 * i) + (entry(8 * i + 4) << 16);
      codes |= (i < SIGN_BIT ? signs << (SIGN_BIT - i) : signs >> (i - SIGN_BIT)) & NIBBLES << SIGN_BIT;
      octets.at[i] =
          EXCHANGES ? __byte_perm(codes, shuffle_xor(codes, 1), quad_lane() % 2 ? 0x3276 : 0x5410) : codes;
    }
    return octets;
  }

 private:
  static constexpr bool EXCHANGES = !F16_ACTIVATIONS;
  static constexpr int SIGN_BIT = Book::LEVELS == 8 ? 2 : 3;  // the sign's position within a code
  static constexpr u32 NIBBLES = 0x11111111;

  static int octet_start(int octet) {
    return quartet_start(2 * octet + (EXCHANGES ? quad_lane() % 2 : 0)) & -8;
  }

  static constexpr int index_at(int at, int weight) {
    return at + int(SIGNS) + weight / Book::WIDTH * Book::INDEX_BITS;
  }

  static u32 all_signs(u32 held) {
    if constexpr (SIGNS == Signs::ALL_BUT_THE_EIGHTH) {
      u32 parities = held ^ held << 16;
      parities ^= parities << 8;
      return held | ((parities ^ parities << 4) & 0xf0000000);
    } else if constexpr (SIGNS == Signs::ONE_FOR_32) {
      return (EXCHANGES ? reduce_lanes<4>(held << quad_lane(), Plus{}) : held * 15) * NIBBLES;
    } else {
      return SIGNS == Signs::EACH ? held : held * NIBBLES;
    }
  }
};
