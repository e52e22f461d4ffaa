// Single-thread instructions on NVIDIA's GPUs.
#pragma once

#include "arch/types.cuh"

inline float widen_f16(u16 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

// Rounds two floats to the nearest f16, with the first in the low bits.
inline u32 round_f16x2(float first, float second) {
  u32 pair;
  if constexpr (TIER >= MMA) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(first), "f"(second));
  }
  return pair;
}

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Returns acc plus the dot product of two vectors of four int8 (dp4a).
inline int dot4(u32 a, u32 b, int acc) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(acc) : "r"(a), "r"(b));
  return acc;
}

// A scheduling barrier for one value. Computing the value later would keep its inputs in registers, and what
// depends on it must not move earlier. NVIDIA's compiler needs no such barrier.
inline void settle(auto&) {}

// Permutes bytes as __byte_perm does, but saves its mask. Every selector must be below 8.
inline u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}

// Starts to fetch the 128 bytes at an address into L2.
inline void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Returns the block's dynamic shared memory, which has SHARED_BYTES bytes.
inline u8* shared_memory() {
  // Static shared memory is padded to this alignment, and the tiers without wgmma have no room for more.
  extern __shared__ __align__(HAS_WGMMA ? SWIZZLE_ALIGNMENT : 128) u8 bytes[];
  return bytes;
}

inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// NVRTC has no header with offsetof.
#define OFFSET_OF(Type, member) __INTADDR__(&((Type*)0)->member)

// Defines the entry point that the host launches. Its one parameter stays in constant memory.
#if __CUDA_ARCH__ >= 700
#define ENTRY(name, Type) \
  extern "C" __global__ void name(const __grid_constant__ Type kernel) { kernel.run(); }
#else
#define ENTRY(name, Type) \
  extern "C" __global__ void name(const Type kernel) { kernel.run(); }
#endif
