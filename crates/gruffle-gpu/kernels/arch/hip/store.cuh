// Predicated stores to global memory. On AMD's GPUs the predicate is the mask of active lanes.
#pragma once

#include "arch/types.cuh"

template <class T>
inline void store_if(bool condition, T* to, T x) {
  if (condition) *to = x;
}

// A plain add suffices, as the thread is the only writer. AMD's atomic float adds are slow or missing.
inline void add_if(bool condition, float* to, float x) {
  if (condition) *to += x;
}

inline void add_if(bool condition, float2* to, float2 x) {
  if (condition) *to = {to->x + x.x, to->y + x.y};
}
