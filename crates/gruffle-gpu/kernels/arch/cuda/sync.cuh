// Programmatic dependent launch (PDL), which lets consecutive kernels overlap, and ordering between blocks and
// with the host.
#pragma once

#include "arch/types.cuh"

// Lets the next kernel start early (PDL), so that it can prefetch what this kernel does not write.
inline void pdl_launch_dependents() {
  if constexpr (HAS_PDL) asm volatile("griddepcontrol.launch_dependents;");
}

// Waits for the kernels before this one (PDL). Until then a kernel must write nothing, and read only weights,
// the step's description and what earlier steps cached. It may also read what the kernel before it had
// waited for when it let this one start. Every kernel that is launched with PDL must call this, so that waiting is
// transitive.
inline void pdl_wait() {
  if constexpr (HAS_PDL) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Increments a counter, which wraps from `last` to zero, and returns its old value. The increment has
// acquire-release semantics at device scope.
inline u32 count_arrival(u32* counter, u32 last) {
  u32 before;
  if constexpr (TIER == DP4A) {
    __threadfence();
    before = atomicInc(counter, last);
    __threadfence();
  } else {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(last)
                 : "memory");
  }
  return before;
}

// Orders the accesses before it, with those that the thread has synchronised with, for the host too.
inline void fence_system() { __threadfence_system(); }

// Polls a word in pinned memory until the host has cleared it. What the host wrote before is then visible.
inline void wait_for_zero(const u64* word) {
  if constexpr (TIER == DP4A) {
    while (*static_cast<const volatile u64*>(word)) continue;
    fence_system();
  } else {
    u64 seen;
    do {
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(seen) : "l"(word) : "memory");
    } while (seen);
  }
}
