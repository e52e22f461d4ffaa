// Ordering between blocks on AMD's GPUs. They have no PDL, so kernels never overlap.
#pragma once

#include "arch/types.cuh"

inline void pdl_launch_dependents() {}
inline void pdl_wait() {}

inline u32 count_arrival(u32* counter, u32 last) {
  return __builtin_amdgcn_atomic_inc32(counter, last, __ATOMIC_ACQ_REL, "agent");
}

inline void fence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }

inline void wait_for_zero(const u64* word) {
  while (__atomic_load_n(word, __ATOMIC_ACQUIRE)) continue;
}
