// Single-thread instructions on AMD's GPUs. The files of arch/cuda/ say what each function means.
#pragma once

#include "arch/types.cuh"

static_assert(TIER == DP4A);

// HIP's own vector types are classes with operators, unlike CUDA's, so these replace them.
struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

inline float widen_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

inline u32 round_f16x2(float first, float second) {
  const _Float16 pair[2] = {_Float16(first), _Float16(second)};
  return __builtin_bit_cast(u32, pair);
}

inline float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
inline float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

inline int dot4(u32 a, u32 b, int acc) {
#if defined(__GFX11__) || defined(__GFX12__)
  // From RDNA 3 on, the instruction takes the sign of each operand.
  return __builtin_amdgcn_sudot4(true, a, true, b, acc, false);
#else
  return __builtin_amdgcn_sdot4(a, b, acc, false);
#endif
}

inline void settle(auto& word) { asm volatile("" : "+v"(word)); }

// HIP's own __byte_perm indexes an array of bytes, which lands in scratch memory. AMD's permute instruction
// takes a byte for each selector, where CUDA's takes four bits.
inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  const u32 pairs = (selectors & 0x77) | (selectors & 0x7700) << 8;
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}

inline u32 pick_bytes(u32 low, u32 high, u32 selectors) { return __byte_perm(low, high, selectors); }

// HIP's own __fmul_rn may be contracted into an FMA.
inline float __fmul_rn(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}

// HIP lacks these cache-hinted accesses, or has them for few types. Plain accesses suffice, because the
// fences of count_arrival keep the caches coherent.
inline auto __ldg(const auto* from) { return *from; }
inline auto __ldcg(const auto* from) { return *from; }
inline void __stcg(auto* to, auto x) { *to = x; }

inline u8* shared_memory() {
  extern __shared__ __attribute__((aligned(128))) u8 bytes[];
  return bytes;
}

#define OFFSET_OF(Type, member) __builtin_offsetof(Type, member)

// Unless it knows the size of a block, the compiler leaves registers for 1,024 threads.
#define ENTRY(name, Type)                                                                         \
  extern "C" __global__ __attribute__((amdgpu_flat_work_group_size(THREADS, THREADS))) void name( \
      const Type kernel) {                                                                        \
    kernel.run();                                                                                 \
  }

// AMD's GPUs have no prefetch instruction.
inline void prefetch_l2(const void*) {}
