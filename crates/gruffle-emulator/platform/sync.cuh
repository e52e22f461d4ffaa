// Ordering between blocks and between kernels. The emulator runs both one after another, so it has no PDL.
#pragma once

#include "arch/types.cuh"

static_assert(!HAS_WGMMA && !HAS_TMA && !HAS_PDL, "the emulator has none of Hopper's instructions");

inline void pdl_launch_dependents() {}
inline void pdl_wait() {}

inline u32 count_arrival(u32* counter, u32 last) {
  return atomicExch(counter, *counter >= last ? 0 : *counter + 1);
}

inline void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

extern "C" int sched_yield();

inline void wait_for_zero(const u64* word) {
  while (__atomic_load_n(word, __ATOMIC_ACQUIRE)) sched_yield();
}
