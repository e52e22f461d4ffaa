// A lane's 32 codes of BITS bits in BITS words, packed so that a shift and an AND make four int8.
//
// Byte b of all the words forms one bit string, from the top of the first word down. That string holds code b
// of each four in turn. A code is stored less half its range, so that at the top of a byte it needs no sign
// extension and no zero point.
//
// Lane 4g + t has word t of each of the K block's 8 core matrices, so a group's codes lie in four lanes.
#pragma once

#include "arch/fragment.cuh"

template <int BITS>
struct Int8Codes {
  static constexpr int MIDDLE = 1 << (BITS - 1);
  // The value of one int8 unit, in codes.
  static constexpr float UNIT = 1.0f / (1 << (8 - BITS));

  u32 words[BITS];

  // Packs this lane's part of the K block that begins at `first_column`.
  static Int8Codes of(const auto& row, int first_column) {
    Int8Codes codes = {};
#pragma unroll
    for (int core_matrix = 0; core_matrix < CORE_MATRICES; ++core_matrix) {
      u32 bytes = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bytes |= u32(row.code(first_column + 16 * core_matrix + 4 * quad_lane() + i) ^ MIDDLE)
                 << (8 * i + 8 - BITS);
      }
      codes.words[word(core_matrix)] |= (bytes & mask(0, fitting(core_matrix))) >> start(core_matrix);
      if (fitting(core_matrix) < BITS)
        codes.words[word(core_matrix) + 1] |= (bytes & mask(fitting(core_matrix), BITS))
                                              << fitting(core_matrix);
    }
    return codes;
  }

  // Returns this lane's word of a core matrix: four int8 of (code - MIDDLE) / UNIT.
  u32 operator[](int core_matrix) const {
    u32 bytes = words[word(core_matrix)] << start(core_matrix) & mask(0, fitting(core_matrix));
    if (fitting(core_matrix) < BITS)
      bytes |= words[word(core_matrix) + 1] >> fitting(core_matrix) & mask(fitting(core_matrix), BITS);
    return bytes;
  }

 private:
  static constexpr int CORE_MATRICES = BLOCK_K / 16;

  // Bits are counted from the top of each byte.
  static constexpr u32 mask(int from, int to) { return (0xff >> from & ~(0xff >> to)) * 0x01010101u; }
  static constexpr int word(int core_matrix) { return core_matrix * BITS / 8; }
  static constexpr int start(int core_matrix) { return core_matrix * BITS % 8; }
  static constexpr int fitting(int core_matrix) { return least(BITS, 8 - start(core_matrix)); }
};
