// Warp-wide primitives on NVIDIA's GPUs. Every lane of the warp must make each call.
#pragma once

#include "arch/types.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

// Synchronises the warp's lanes, and orders their accesses to memory.
inline void sync_warp() { __syncwarp(); }

// Runs `work` in one lane, by elect.sync on Hopper. A test of the lane's index would make the compiler wrap
// each TMA copy in a loop over the lanes, and keep what follows out of uniform registers.
__forceinline__ void elect_one(auto work) {
  u32 elected = threadIdx.x % LANES == 0;
  if constexpr (TIER == WGMMA) {
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  }
  if (elected) work();
  sync_warp();
}

// Returns the value of the lane whose index differs from this lane's in the bits of `mask`.
template <class T>
inline T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(ALL_LANES, value, mask);
}

// Returns the value of lane `index` in this lane's segment of WIDTH lanes.
template <int WIDTH = LANES, class T>
inline T shuffle(T value, int index) {
  return __shfl_sync(ALL_LANES, value, index, WIDTH);
}

inline bool warp_any(bool condition) { return __any_sync(ALL_LANES, condition); }

inline u32 warp_max(u32 value) {
  if constexpr (TIER >= MMA) {
    asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  } else {
    for (int mask = LANES / 2; mask > 0; mask /= 2) value = max(value, shuffle_xor(value, mask));
  }
  return value;
}
