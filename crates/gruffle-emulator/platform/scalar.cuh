// Single-thread instructions, emulated. The files of kernels/arch/cuda/ say what each function means.
#pragma once

#include "arch/types.cuh"

inline float widen_f16(u16 bits) {
  const u32 sign = u32(bits & 0x8000) << 16;
  const u32 rest = u32(bits & 0x7fff) << 13;
  if (rest >= 0x7c00 << 13) return __uint_as_float(sign | 0x7f800000 | rest);
  // Subnormal floats are slow on many processors.
  const float magnitude = rest < 1 << 23 ? (bits & 0x3ff) * 0x1p-24f : __uint_as_float(rest + (112 << 23));
  return __uint_as_float(sign | __float_as_uint(magnitude));
}

EMULATOR_CALL u32 round_f16(float x) {
  if (x != x) return 0x7fff;
  const u32 sign = __float_as_uint(x) >> 16 & 0x8000;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  // Adding a float whose last bit is worth the f16's last bit rounds to the nearest, and ties to even.
  const u32 exponent = max(__float_as_uint(x) >> 23 & 0xff, 113u);
  const u32 addend = (exponent + 13) << 23;
  return sign | ((exponent - 113) << 10) + __float_as_uint(fabsf(x) + __uint_as_float(addend)) - addend;
}

inline u32 round_f16x2(float first, float second) { return round_f16(first) | round_f16(second) << 16; }

inline float flush_to_zero(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

EMULATOR_CALL float fast_exp2(float x) { return flush_to_zero(exp2f(x)); }
EMULATOR_CALL float fast_reciprocal(float x) { return flush_to_zero(1 / flush_to_zero(x)); }

EMULATOR_CALL int dot4(u32 a, u32 b, int acc) {
  return acc + i8(a) * i8(b) + i8(a >> 8) * i8(b >> 8) + i8(a >> 16) * i8(b >> 16) +
         i8(a >> 24) * i8(b >> 24);
}

inline void settle(auto&) {}

// As in PTX's prmt, a selector of 8 or more fills its byte with the sign of the byte that it picks.
EMULATOR_CALL u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  const u32 bytes = __byte_perm(low, high, selectors);
  const u32 signs = (bytes >> 7 & 0x01010101) * 0xff;
  return __byte_perm(bytes, signs, (selectors >> 1 & 0x4444) | 0x3210);
}

inline u8* shared_memory() { return emulator::place().shared; }

#define OFFSET_OF(Type, member) __builtin_offsetof(Type, member)

#define ENTRY(name, Type)                                                                                    \
  extern "C" [[gnu::visibility("default")]] emulator::Exports emulator_connect(const emulator::Host* host) { \
    return emulator::connect<Type>(*host, #name);                                                            \
  }

inline void prefetch_l2(const void*) {}
