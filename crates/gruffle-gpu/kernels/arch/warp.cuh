// What the lanes of a warp do together.
#pragma once

#include "arch/prelude.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

inline int lane_index() { return threadIdx.x % LANES; }

// Through a shuffle, which tells the compiler that all lanes agree: it can then use uniform registers.
inline int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0); }

inline void sync_warp() { __syncwarp(); }

// True in one lane. Unlike a test of the lane's index, it tells the compiler so, which otherwise wraps each
// bulk copy in a loop over the lanes.
inline bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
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

inline u32 warp_max(u32 value) { return __reduce_max_sync(ALL_LANES, value); }
