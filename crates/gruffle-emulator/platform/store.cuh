// Predicated stores to global memory, emulated.
#pragma once

#include "arch/types.cuh"

template <class T>
inline void store_if(bool condition, T* to, Either<true, T, T> x) {
  if (condition) *to = x;
}

inline void add_if(bool condition, float* to, float x) {
  if (condition) *to += x;
}

inline void add_if(bool condition, float2* to, float2 x) {
  if (condition) *to = {to->x + x.x, to->y + x.y};
}
