// What the lanes of a warp do together.
#pragma once

#include "arch/prelude.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

inline int lane_index() { return threadIdx.x % LANES; }

// Through a shuffle, which tells the compiler that all lanes agree: it can then use uniform registers.
inline int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0); }

inline void sync_warp() { __syncwarp(); }

// Runs `work` in one lane. A test of the lane's index would do too, but the compiler would wrap each bulk
// copy in a loop over the lanes, and keep what follows out of uniform registers.
__forceinline__ void by_one_lane(auto work) {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  if (elected) work();
  sync_warp();
}

// The value of the lane whose index differs from this one's in the bits of `mask`.
template <class T>
inline T exchange(T value, int mask) {
  return __shfl_xor_sync(ALL_LANES, value, mask);
}

template <class T>
inline T from_first_lane(T value) {
  return __shfl_sync(ALL_LANES, value, 0);
}

inline bool in_any_lane(bool condition) { return __any_sync(ALL_LANES, condition); }

inline u32 warp_max(u32 value) { return __reduce_max_sync(ALL_LANES, value); }
