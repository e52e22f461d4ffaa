// The built-ins that CUDA and HIP give a kernel without any header. One fiber runs at a time, so atomics are
// plain accesses.
#pragma once

#include "platform/host.cuh"

#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// A block runs on one host thread, which first fills its `__shared__` variables with garbage.
#define __shared__ thread_local

struct dim3 {
  unsigned x, y, z;
};

#define threadIdx (dim3{emulator::place().thread, 0, 0})
#define blockIdx (dim3{emulator::place().block, 0, 0})
#define blockDim (dim3{emulator::place().threads, 1, 1})
#define gridDim (dim3{emulator::place().blocks, 1, 1})

#define VECTORS(name, T)                             \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }

VECTORS(float, float);
VECTORS(int, int);
VECTORS(uint, unsigned);

inline int __syncthreads_count(bool yes) { return emulator::count(emulator::Instruction::SYNC_BLOCK, yes); }
inline int __syncthreads_or(bool yes) { return __syncthreads_count(yes) != 0; }
inline void __syncthreads() { __syncthreads_count(false); }
inline void __threadfence() {}

inline auto __ldg(const auto* from) { return *from; }
inline auto __ldcg(const auto* from) { return *from; }
inline void __stcg(auto* to, auto value) { *to = value; }

inline auto min(auto a, auto b) { return a < b ? a : b; }
inline auto max(auto a, auto b) { return a > b ? a : b; }
inline float min(float a, float b) { return a < b || b != b ? a : b; }
inline float max(float a, float b) { return a > b || b != b ? a : b; }
inline int abs(int x) { return x < 0 ? -x : x; }

template <class T>
inline T atomicExch(T* at, auto value) {
  const T old = *at;
  *at = value;
  return old;
}

template <class T>
inline T atomicAdd(T* at, auto value) {
  return atomicExch(at, *at + T(value));
}

template <class T>
inline T atomicMax(T* at, auto value) {
  return atomicExch(at, max(*at, T(value)));
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }

// Each of the selector's four lowest nibbles picks one of the eight bytes.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  const auto pick = [&](int i) { return unsigned(bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

extern "C" {
float fabsf(float), sqrtf(float), rintf(float), floorf(float), ceilf(float), copysignf(float, float);
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float sinf(float), cosf(float), tanhf(float), fmaf(float, float, float);
int printf(const char*, ...);
}

#define fminf(a, b) min(float(a), float(b))
#define fmaxf(a, b) max(float(a), float(b))
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }

// Like the GPU's conversion, this saturates, and turns NaN into zero.
EMULATOR_CALL int __float2int_rn(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(rintf(max(x, -0x1p31f)));
}
