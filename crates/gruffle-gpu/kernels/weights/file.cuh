// Weights as a GGUF file holds them.
//
// A format is the struct of its quantization block, with:
//   WEIGHTS  The number of weights in a block.
//   Slab     The resident layout, in which the GEMMs and GEMVs read the format.
// A float format also has `value()`, and a quantized one has `code(i)` and `group(i)` for weight i of the
// block. A format with a grid has `index(i)` and `sign(i)` in place of `code(i)`.
#pragma once

#include "arch/prelude.cuh"

// The scales that a group of 16 or 32 weights shares. A weight is d * scale * (code - zero) - dmin * min.
struct Group {
  float d = 0;
  int scale = 1;
  float dmin = 0;
  int min = 1;
};

// Returns field i of an array of BITS-bit fields. The lowest bits of STRIDE consecutive bytes hold STRIDE
// fields, their next bits hold the next STRIDE fields, and so on until those bytes are full.
template <int BITS, int STRIDE>
inline int field(const u8* bytes, u32 i) {
  constexpr int LAYERS = 8 / BITS;
  return bytes[i / (STRIDE * LAYERS) * STRIDE + i % STRIDE] >> (i / STRIDE % LAYERS * BITS) &
         ((1 << BITS) - 1);
}

// The scales and mins of Q4_K and Q5_K. The last four groups' top bits fill the bytes of the first four.
struct SixBitGroups {
  u8 bytes[12];

  Group group(half d, half dmin, int index) const {
    if (index < 4) return {d, bytes[index] & 63, dmin, bytes[index + 4] & 63};
    const int low = bytes[index + 4];
    return {d, (low & 15) | bytes[index - 4] >> 6 << 4, dmin, low >> 4 | bytes[index] >> 6 << 4};
  }
};

// Returns sign i of eight. The lowest bits hold seven, and the eighth gives the signs even parity.
inline int even_sign(u32 bits, u32 i) { return (i < 7 ? bits >> i : __popc(bits & 127)) & 1; }

// The word that IQ2_XXS and IQ3_XXS hold for 32 weights: four times seven signs, and an odd scale.
struct SignsAndScale {
  u16 halves[2];

  int sign(u32 i) const { return even_sign((halves[0] | u32(halves[1]) << 16) >> i / 8 * 7, i % 8); }
  int scale() const { return 2 * (halves[1] >> 12) + 1; }
};

template <class Format>
struct FileRow {
  const Format* blocks;
  int columns;

  FileRow(const void* matrix, i64 row, int columns)
      : blocks(static_cast<const Format*>(matrix) + row * (columns / Format::WEIGHTS)), columns(columns) {}

  // The accessors return zeros past the row's end, which pads the row to whole K blocks.
  int code(u32 column) const { return column < columns ? block(column).code(column % Format::WEIGHTS) : 0; }
  int index(u32 column) const { return column < columns ? block(column).index(column % Format::WEIGHTS) : 0; }
  int sign(u32 column) const { return column < columns ? block(column).sign(column % Format::WEIGHTS) : 0; }

  Group group(u32 column) const {
    return column < columns ? block(column).group(column % Format::WEIGHTS) : Group{};
  }

  float weight(u32 column) const {
    if constexpr (Format::WEIGHTS == 1) {
      return column < columns ? block(column).value() : 0.0f;
    } else if constexpr (Format::Slab::IS_INDEXED) {
      const Group g = group(column);
      return g.d * g.scale * Format::Slab::level(*this, column);
    } else {
      const Group g = group(column);
      return g.d * g.scale * (code(column) - Format::Slab::ZERO) - g.dmin * g.min;
    }
  }

 private:
  const Format& block(u32 column) const { return blocks[column / Format::WEIGHTS]; }
};
