// The types and arithmetic that every kernel uses.
#pragma once

#include "platform/scalar.cuh"

constexpr float FLOAT_MAX = 0x1.fffffep127f;
constexpr float LOG2_E = 1.44269504f;

constexpr int ceil_div(int n, int d) { return (n + d - 1) / d; }
constexpr int round_up(int n, int d) { return ceil_div(n, d) * d; }
constexpr int power_of_two_from(int n) { return n <= 1 ? 1 : 2 * power_of_two_from(ceil_div(n, 2)); }
constexpr int least(int a) { return a; }
constexpr int least(int a, int b, auto... rest) { return least(a < b ? a : b, rest...); }
constexpr int greatest(int a) { return a; }
constexpr int greatest(int a, int b, auto... rest) { return greatest(a > b ? a : b, rest...); }

inline float minus_infinity() { return __uint_as_float(0xff800000); }
inline bool is_finite(float x) { return fabsf(x) <= FLOAT_MAX; }

template <class T>
inline T& item(u8* bytes, int index) {
  return reinterpret_cast<T*>(bytes)[index];
}

template <class T>
inline T item(const u8* bytes, int index) {
  return reinterpret_cast<const T*>(bytes)[index];
}

struct half {
  u16 bits;

  operator float() const { return widen_f16(bits); }
};

// A pair of f16, with the first in the low bits.
struct half2 {
  u32 bits;

  static constexpr half2 both(u32 half_bits) { return {half_bits * 0x10001}; }
  static half2 round(float first, float second) { return {round_f16x2(first, second)}; }

  float operator[](int index) const { return widen_f16(bits >> (16 * index)); }
};
