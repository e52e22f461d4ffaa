// Predicated stores to global memory. Given an `if`, the compiler branches around each store of an unrolled
// epilogue, and can no longer overlap the arithmetic before the stores.
#pragma once

#include "arch/types.cuh"

#define PREDICATED(instruction, ...)                                                                       \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction ";}" ::"r"(int(condition)), "l"(to), \
               __VA_ARGS__)

inline void store_if(bool condition, Words<1>* to, Words<1> x) {
  PREDICATED("st.global.b32 [%1], %2", "r"(x.at[0]));
}
inline void store_if(bool condition, float* to, float x) { PREDICATED("st.global.f32 [%1], %2", "f"(x)); }

inline void store_if(bool condition, Words<2>* to, Words<2> x) {
  PREDICATED("st.global.v2.b32 [%1], {%2, %3}", "r"(x.at[0]), "r"(x.at[1]));
}

inline void store_if(bool condition, float2* to, float2 x) {
  PREDICATED("st.global.v2.f32 [%1], {%2, %3}", "f"(x.x), "f"(x.y));
}

// Adds in the L2 cache (`red`), so that the thread never waits for the old value. The thread must be the only
// writer.
inline void add_if(bool condition, float* to, float x) { PREDICATED("red.global.add.f32 [%1], %2", "f"(x)); }

inline void add_if(bool condition, float2* to, float2 x) {
  if constexpr (TIER == WGMMA) {
    PREDICATED("red.global.add.v2.f32 [%1], {%2, %3}", "f"(x.x), "f"(x.y));
  } else {
    add_if(condition, &to->x, x.x);
    add_if(condition, &to->y, x.y);
  }
}

#undef PREDICATED
