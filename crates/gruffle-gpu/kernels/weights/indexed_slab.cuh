// A slab of weights whose codes are indices into a codebook. A weight is d * scale * the level of its code.
//
// The slab holds the file's bits as a string for each lane: the codes of the lane's two rows, and then their
// scales. Any d follows the strings. Every tier looks the levels up in registers, four bytes to a byte
// permute.
#pragma once

#include "weights/indexed_codes.cuh"
#include "weights/indexed_scales.cuh"
#include "weights/lane_bits.cuh"

// A lane's 32 levels of one row, plus MIDDLE.
struct Levels {
  static constexpr int MIDDLE = F16_ACTIVATIONS ? 128 : 0;
  static constexpr float UNIT = 1;

  u32 quartets[LANE_QUARTETS];

  template <class Book>
  static Levels of(Words<LANE_OCTETS> octets) {
    const auto look_up = [](u64 table, u32 codes) {
      table ^= MIDDLE * 0x0101010101010101ull;
      // threadIdx.y is zero. Adding it keeps the table in a register; a constant would be reloaded for each
      // permute.
      return pick_bytes(u32(table) + threadIdx.y, u32(table >> 32), codes);
    };
    Levels levels;
#pragma unroll
    for (int quartet = 0; quartet < LANE_QUARTETS; ++quartet) {
      const u32 octet = octets.at[quartet / 2];
      const int shift = quartet % 2 * 16;
      if constexpr (Book::LEVELS == 8) {
        levels.quartets[quartet] = look_up(Book::LOW, octet >> shift);
      } else {
        // A permute looks up eight levels, so the top bit of each code selects between two lookups.
        const u32 codes = (octet & 0x77777777) >> shift;
        const u32 selectors = (octet & 0x88888888) / 2 + 0x32103210;
        levels.quartets[quartet] =
            pick_bytes(look_up(Book::LOW, codes), look_up(Book::HIGH, codes), selectors >> shift);
      }
    }
    return levels;
  }

  u32 operator[](int quartet) const { return quartets[quartet]; }
};

template <class CodeLayout, class Scale>
class IndexedSlab {
  using Book = typename CodeLayout::Book;
  using Bits = LaneBits<2 * (CodeLayout::BITS + LANE_COLUMNS / Scale::GROUP * Scale::BITS)>;

 public:
  using Codes = Levels;
  static constexpr int BYTES = Bits::BYTES + (Scale::HAS_D ? CORE_MATRIX * sizeof(half2) : 0);
  static constexpr int ZERO = Levels::MIDDLE;
  static constexpr int GROUPS = LANE_COLUMNS / Scale::GROUP;
  static constexpr bool IS_CODED = true, IS_INDEXED = true;
  static constexpr float BOOST = SCALE_BOOST;

  IndexedSlab() = default;

  explicit IndexedSlab(const u8* slab) : bits_(Bits::load(slab)) {
    if constexpr (Scale::HAS_D) d_ = item<half2>(slab + Bits::BYTES, fragment_row());
  }

  // Looks up this lane's levels of one row. A whole warp must call this.
  Levels row(int row) const { return Levels::of<Book>(CodeLayout::octets(bits_, row * CodeLayout::BITS)); }

  // Whether the layout gives f16 with no lookup. If so, `pair` returns them, and they are GAIN times too large.
  static constexpr bool GIVES_F16 = requires { CodeLayout::GAIN; };
  using Layout = CodeLayout;

  half2 pair(int row, int index) const { return CodeLayout::pair(bits_, row * CodeLayout::BITS, index); }

  Group group(int row, int group) const {
    const float scale = Scale::unpack(bits_.get(scale_at(row, group), Scale::BITS));
    return {.d = Scale::HAS_D ? d_[row] * scale : scale};
  }

  // Returns the level of a weight in the file.
  static float level(const auto& row, int column) {
    const u32 code = CodeLayout::code(row, column);
    return i8((code < 8 ? Book::LOW : Book::HIGH) >> code % 8 * 8) * Book::UNIT;
  }

  static float bound(const auto& row, int first_column) {
    return largest_factor<GROUPS>(row, first_column) * (BOOST * Book::UNIT);
  }

  template <class Row>
  static void store(u8* slab, const Row (&rows)[2], const float (&factors)[2], int first_column) {
    Bits bits;
    Group groups[2][GROUPS];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      CodeLayout::put(bits, row * CodeLayout::BITS, rows[row], first_column);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        Group& g = groups[row][group] = rows[row].group(group_start<GROUPS>(first_column, group));
        g.d = g.d * (BOOST * Book::UNIT) * factors[row];
        bits.put(scale_at(row, group), Scale::BITS, Scale::pack(g));
      }
    }
    bits.store(slab);
    if (Scale::HAS_D && quad_lane() == 0) item<half2>(slab + Bits::BYTES, fragment_row()) = round_d(groups);
  }

 private:
  static constexpr int scale_at(int row, int group) {
    return 2 * CodeLayout::BITS + (row * GROUPS + group) * Scale::BITS;
  }

  Bits bits_;
  half2 d_ = {};
};
