// Lane and warp indices.
#pragma once

#include "arch/prelude.cuh"
#include "platform/warp.cuh"

inline int lane_index() { return threadIdx.x % LANES; }

// Broadcasts lane 0's value. That tells the compiler that all lanes agree, so it can use uniform registers.
template <class T>
inline T warp_uniform(T value) {
  return shuffle(value, 0);
}

inline int warp_index() { return warp_uniform(threadIdx.x / LANES); }
