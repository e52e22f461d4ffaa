// The types and arithmetic that every kernel uses. NVRTC brings no headers, not even for f16.
//
// The host defines these before it includes a kernel:
//   LANES          threads in a warp
//   STRIP, CHUNK   rows and columns in a slab of weights
//   PAGE_TOKENS    positions in a page of the KV cache
//   TOKEN_PADDING  operands and places have room for a multiple of this many tokens
//   THREADS        threads in a block
//   SHARED_BYTES   dynamic shared memory of a block
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr float FLOAT_MAX = 0x1.fffffep127f;
constexpr float LOG2_E = 1.44269504f;

constexpr int divide_up(int n, int d) { return (n + d - 1) / d; }
constexpr int round_up(int n, int d) { return divide_up(n, d) * d; }
constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int greatest(int a) { return a; }
constexpr int greatest(int a, int b, auto... rest) { return greatest(a > b ? a : b, rest...); }

inline float minus_infinity() { return __uint_as_float(0xff800000); }
inline bool is_finite(float x) { return fabsf(x) <= FLOAT_MAX; }

// N words that move as one load or store.
template <int N>
struct alignas(4 * N) Words {
  u32 at[N];
};

struct half {
  u16 bits;

  operator float() const {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
  }
};

// Two f16, the first in the low bits.
struct half2 {
  u32 bits;

  static constexpr half2 both(u32 half_bits) { return {half_bits * 0x10001}; }

  static half2 round(float first, float second) {
    half2 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair.bits) : "f"(second), "f"(first));
    return pair;
  }

  // One of the two, twice. The assembler folds this into the instruction that uses it.
  half2 twice(int index) const {
    half2 pair;
    if (index == 0) {
      asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(pair.bits) : "r"(bits));
    } else {
      asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(pair.bits) : "r"(bits));
    }
    return pair;
  }
};

inline half2 operator-(half2 a, half2 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  return a;
}

inline half2 operator*(half2 a, half2 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
  return a;
}

inline half2 multiply_add(half2 a, half2 b, half2 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a.bits) : "r"(b.bits), "r"(c.bits));
  return a;
}

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline u8* shared_memory() {
  extern __shared__ __align__(128) u8 bytes[];
  return bytes;
}

inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class T>
inline T* shared_pointer(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}
