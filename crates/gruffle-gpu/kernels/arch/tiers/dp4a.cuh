// The tier without tensor cores, which emulates the MMAs of arch/fragment.cuh with dp4a and f32 FMAs.
//
// A lane gathers the whole of its two rows of A and two columns of B, and computes their four dot products
// itself. Callers use each operand several times, which pays for the gathering.
#pragma once

#include "arch/fragment.cuh"
#include "arch/tiers/register_copy.cuh"
#include "arch/tiers/scalar_floats.cuh"

struct FragmentA {
  Words<4> rows[2][2];  // [k_half] [row]

  explicit FragmentA(const Fragment& fragment) {
#pragma unroll
    for (int i = 0; i < 16; ++i) rows[i / 8][i / 4 % 2].at[i % 4] = shuffle<4>(fragment.cores[i / 4], i % 4);
  }
};

struct FragmentB {
  Words<4> columns[2][2];  // [k_half] [column]

  template <Major MAJOR = Major::K_MAJOR>
  static FragmentB load(const u8* first, int k_stride) {
    FragmentB b;
#pragma unroll
    for (int k_half = 0; k_half < 2; ++k_half) {
      Words<4>* columns = b.columns[k_half];
      const u8* bytes = first + k_half * k_stride;
      if constexpr (MAJOR == Major::K_MAJOR) {
        columns[0] = item<Words<4>>(bytes, 2 * quad_lane());
        columns[1] = item<Words<4>>(bytes, 2 * quad_lane() + 1);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 even = item<u32>(bytes, 8 * i + quad_lane());
          const u32 odd = item<u32>(bytes, 8 * i + 4 + quad_lane());
          columns[0].at[i] = __byte_perm(even, odd, 0x5410);
          columns[1].at[i] = __byte_perm(even, odd, 0x7632);
        }
      }
    }
    return b;
  }
};

// Returns the word that holds element k of a row or a column of 16-bit elements.
inline u32 word_at(const Words<4> (&lines)[2][2], int line, int k) {
  return lines[k / CORE_MATRIX][line].at[k / 2 % 4];
}

// Dequantizes from bytes straight to f32, without passing through f16.
template <Major MAJOR>
class Q8FragmentB {
 public:
  Q8FragmentB(const u8* first, int k_stride, const u8* scales)
      : codes_(FragmentB::load<MAJOR>(first, k_stride)), scales_(scales), k_stride_(k_stride) {}

  auto operator[](int byte) const {
    return [=, this](int column, int k) {
      // This is the magic-number conversion: with a byte as its second byte, the f32 32,768 becomes 32,768 +
      // byte. An int-to-float instruction is four times as slow.
      const u32 selectors = 0x3040 | (k % 2 * 2 + byte) << 4;
      const float biased =
          __uint_as_float(__byte_perm(0x47000000, word_at(codes_.columns, column, k), selectors));
      return (biased - (32768 + 128)) * scale(column, k);
    };
  }

 private:
  float scale(int column, int k) const {
    if constexpr (MAJOR == Major::K_MAJOR) return item<half2>(scales_, quad_lane())[column];
    return half2{item<Words<4>>(scales_ + k / CORE_MATRIX * k_stride_, 0).at[k / 2 % 4]}[k % 2];
  }

  FragmentB codes_;
  const u8* scales_;
  int k_stride_;
};

// Computes the f16 MMA in f32, as Pascal's f16 arithmetic is very slow. `b(column, k)` is an element of B.
inline void mma(float* acc, const FragmentA& a, auto b) {
#pragma unroll
  for (int k = 0; k < MMA_K; ++k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] += half2{word_at(a.rows, i / 2, k)}[k % 2] * b(i % 2, k);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) settle(acc[i]);
}

inline void mma(float* acc, const FragmentA& a, const FragmentB& b) {
  mma(acc, a, [&](int column, int k) { return half2{word_at(b.columns, column, k)}[k % 2]; });
}

inline void mma(int* acc, const FragmentA& a, const FragmentB& b, int k_half) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      acc[i] = dot4(a.rows[k_half][i / 2].at[k], b.columns[k_half][i % 2].at[k], acc[i]);
  }
}

inline void mma(int* acc, const FragmentA& a, const FragmentB& b) {
  mma(acc, a, b, 0);
  mma(acc, a, b, 1);
}
