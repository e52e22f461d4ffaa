// Without tensor cores, a lane gathers the whole of its two rows and two columns, and makes their four dot
// products itself. Callers use each operand several times, which pays for the gathering. See arch/cores.cuh.
#pragma once

#include "arch/cores.cuh"
#include "arch/tiers/register_copy.cuh"
#include "arch/tiers/scalar_floats.cuh"

struct Left {
  Words<4> rows[2][2];  // [core] [row]

  explicit Left(const Fragment& fragment) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      rows[i / 8][i / 4 % 2].at[i % 4] = from_lane<4>(fragment.cores[i / 4], i % 4);
  }
};

struct Right {
  Words<4> columns[2][2];  // [core] [column]

  template <CoreRows ROWS = CoreRows::ALONG>
  static Right load(const u8* first, int along) {
    Right right;
#pragma unroll
    for (int core = 0; core < 2; ++core) {
      Words<4>* own = right.columns[core];
      const u8* bytes = first + core * along;
      if constexpr (ROWS == CoreRows::ALONG) {
        own[0] = item<Words<4>>(bytes, 2 * quad_lane()), own[1] = item<Words<4>>(bytes, 2 * quad_lane() + 1);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 even = item<u32>(bytes, 8 * i + quad_lane()),
                    odd = item<u32>(bytes, 8 * i + 4 + quad_lane());
          own[0].at[i] = __byte_perm(even, odd, 0x5410), own[1].at[i] = __byte_perm(even, odd, 0x7632);
        }
      }
    }
    return right;
  }
};

// The word with element k of a row or a column of 16-bit elements.
inline u32 word_at(const Words<4> (&lines)[2][2], int line, int k) {
  return lines[k / CORE][line].at[k / 2 % 4];
}

// It goes straight from bytes to f32.
template <CoreRows ROWS>
class CodedRight {
 public:
  CodedRight(const u8* first, int along, const u8* scales)
      : cells_(Right::load<ROWS>(first, along)), scales_(scales), along_(along) {}

  auto operator[](int byte) const {
    return [=, this](int column, int k) {
      // In the second byte of 32,768, a byte adds itself. Converting an integer is four times as slow.
      const u32 selectors = 0x3040 | (k % 2 * 2 + byte) << 4;
      const float raised =
          __uint_as_float(__byte_perm(0x47000000, word_at(cells_.columns, column, k), selectors));
      return (raised - (32768 + 128)) * scale(column, k);
    };
  }

 private:
  float scale(int column, int k) const {
    if constexpr (ROWS == CoreRows::ALONG) return item<half2>(scales_, quad_lane())[column];
    return half2{item<Words<4>>(scales_ + k / CORE * along_, 0).at[k / 2 % 4]}[k % 2];
  }

  Right cells_;
  const u8* scales_;
  int along_;
};

// In f32, since Pascal's f16 arithmetic is very slow. `right(column, k)` is an element of the right operand.
inline void multiply(float* sums, const Left& a, auto right) {
#pragma unroll
  for (int k = 0; k < MMA_DEPTH; ++k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += half2{word_at(a.rows, i / 2, k)}[k % 2] * right(i % 2, k);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) settle(sums[i]);
}

inline void multiply(float* sums, const Left& a, const Right& b) {
  multiply(sums, a, [&](int column, int k) { return half2{word_at(b.columns, column, k)}[k % 2]; });
}

inline void multiply(int* sums, const Left& a, const Right& b, int core) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i] = dot4(a.rows[core][i / 2].at[k], b.columns[core][i % 2].at[k], sums[i]);
  }
}

inline void multiply(int* sums, const Left& a, const Right& b) {
  multiply(sums, a, b, 0);
  multiply(sums, a, b, 1);
}
