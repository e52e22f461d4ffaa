// A lane's 32 codes of E2M1, the float of MXFP4 and NVFP4, packed so that shifts and masks make them f16.
//
// With its sign in bit 15 and its other bits in 11 to 9, a code is an f16 of 2^-14 times its value, even if it is
// subnormal. So it needs no lookup. The halves of a word hold the two codes of each of four pairs:
//
//     bit   15    14    13    12    11..9  8..6  5..3  2..0
//     pair  0     2     3     1     0      1     2     3
//           signs                   magnitudes
#pragma once

#include "weights/indexed_codes.cuh"

template <class Codebook>
struct Fp4AsF16Codes {
  using Book = Codebook;
  static constexpr int BITS = 4 * LANE_COLUMNS;
  // The ratio of what `pair` gives to the subnormal that IndexedAsF16 makes of a level, which is twice a code's value.
  static constexpr float GAIN = 0x1p-15f * Book::UNIT / 0x1p-24f;

  static u32 code(const auto& row, int column) { return row.code(column); }

  static void put(auto& bits, int at, const auto& row, int first_column) {
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; ++i) {
      const u32 code = row.code(first_column + LANE_COLUMNS * quad_lane() + i);
      const int top = at + i / 8 * 32 + i % 2 * 16, pair = i % 8 / 2;
      bits.put(top + 9 - 3 * pair, 3, code);
      bits.put(top + 15 - sign_shift(pair), 1, code >> 3);
    }
  }

  static half2 pair(const auto& bits, int at, int index) {
    const u32 word = bits.get(at + index / 4 * 32, 32);
    const int pair = index % 4;
    return {(word << 3 * pair & 0x0e000e00) | (word << sign_shift(pair) & 0x80008000)};
  }

 private:
  static constexpr int sign_shift(int pair) { return pair < 2 ? 3 * pair : pair - 1; }
};

// The int8 tiers look the levels up, as for any codebook.
template <class Book>
using Fp4Codes = Either<F16_ACTIVATIONS, Fp4AsF16Codes<Book>, NibbleCodes<Book>>;
