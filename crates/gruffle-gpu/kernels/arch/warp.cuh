// What the lanes of a warp do together.
#pragma once

#include "arch/prelude.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

inline int lane_index() { return threadIdx.x % LANES; }

// Through a shuffle, which tells the compiler that all lanes agree: it can then use uniform registers.
inline int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0); }

inline void sync_warp() { __syncwarp(); }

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
