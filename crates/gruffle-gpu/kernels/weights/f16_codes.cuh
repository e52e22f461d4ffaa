// A lane's 32 codes of BITS bits in BITS words, packed for fast dequantization: one AND makes a pair of f16.
//
// An f16 whose bits spell an integer n below 2048 has the value n * 2^-24. A masked code is thus already a
// number, without the usual magic-number OR and subtraction, and one FMA makes it a weight, with one
// rounding.
//
// The two halves of a word hold the two codes of a pair. For 5 bits, each half of word w is
//
//     bit 15    14..10      9..5        4..0
//         spare pair 3w + 2 pair 3w + 1 pair 3w
//
// and the five spare bits make pair 15. The lower codes are masked where they lie, and the upper ones after a
// shift that they share.
//
// Lane 4g + t has columns 32t to 32t + 31 of a K block, which are the columns whose scales it has.
#pragma once

#include "arch/fragment.cuh"

template <int BITS>
struct F16Codes {
  u32 words[BITS];

  // Packs this lane's part of the K block that begins at `first_column`.
  static F16Codes of(const auto& row, int first_column) {
    F16Codes codes = {};
    const int first = first_column + quad_lane() * 2 * PAIRS;
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair)
      codes.insert(pair, row.code(first + 2 * pair), row.code(first + 2 * pair + 1));
    return codes;
  }

  // Returns the codes of a pair, times 2^(exponent(pair) - 24).
  half2 operator[](int pair) const {
    if (pair < WHOLE_PAIRS) {
      const int shift = pair % PER_WORD * BITS - exponent(pair);
      return {words[pair / PER_WORD] >> shift & mask(exponent(pair), exponent(pair) + BITS)};
    }
    u32 gathered = 0;
#pragma unroll
    for (int word = 0; word < BITS; ++word)
      gathered |= words[word] >> spare_shift(pair, word) & spare_mask(pair, word);
    return {gathered};
  }

  static constexpr int exponent(int pair) { return pair < WHOLE_PAIRS ? pair % PER_WORD % LOWER * BITS : 0; }

 private:
  static constexpr int PAIRS = 16;
  static constexpr int PER_WORD = 16 / BITS, WHOLE_PAIRS = PER_WORD * BITS, SPARE = 16 % BITS;
  static constexpr int LOWER = ceil_div(PER_WORD, 2);
  static_assert(LOWER * BITS <= 11, "a masked code must stay below 2048");

  void insert(int pair, u32 first, u32 second) {
    const u32 both = first | second << 16;
    if (pair < WHOLE_PAIRS) {
      words[pair / PER_WORD] |= both << (pair % PER_WORD * BITS);
      return;
    }
#pragma unroll
    for (int word = 0; word < BITS; ++word)
      words[word] |= (both & spare_mask(pair, word)) << spare_shift(pair, word);
  }

  static constexpr u32 mask(int from, int to) {
    return from < to ? half2::both((1 << to) - (1 << from)).bits : 0;
  }

  // For a pair that is made of spare bits, returns the bit of its code at which a word's spare bits begin.
  static constexpr int spare_start(int pair, int word) { return word * SPARE - (pair - WHOLE_PAIRS) * BITS; }

  static constexpr u32 spare_mask(int pair, int word) {
    return mask(greatest(spare_start(pair, word), 0), least(spare_start(pair, word) + SPARE, BITS));
  }

  static constexpr int spare_shift(int pair, int word) {
    return spare_mask(pair, word) ? 16 - SPARE - spare_start(pair, word) : 0;
  }
};
