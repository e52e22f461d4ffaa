// Ordering between threads, blocks and kernels, and the copy engine.
#pragma once

#include "arch/warp.cuh"

// Lets the next kernel start, to fetch what this one does not write.
inline void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Until this returns, earlier kernels may still be running: write nothing, and read only weights, the step's
// description and what earlier steps cached. Every kernel must call it, so that waiting is transitive.
inline void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Hardware barrier `id`, for `threads` of the block. Barrier 0 is that of __syncthreads.
inline void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

inline void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders this thread's accesses to shared memory before those of the copy engine and the tensor cores.
inline void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True for the last of `warps` warps to call it, which then sees what they all wrote before. No warp waits
// for another, so their blocks need not run at the same time. The counter is left at zero.
inline bool is_last_warp(u32* counter, int warps) {
  u32 before = ~0u;
  sync_warp();
  by_one_lane([&] {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(warps - 1)
                 : "memory");
  });
  return in_any_lane(before == warps - 1);
}

// A barrier in shared memory, whose phase ends when enough threads and all announced bytes have arrived.
struct Barrier {
  u64 state;

  void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity.
  void wait(u32 parity) {
    asm volatile("{.reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra.uni again;}" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// Starts a copy from global to shared memory. Addresses and size are multiples of 16.
inline void copy_async(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// The same for bytes that are read once: the L2 cache drops them first, and keeps the activations.
inline void stream_async(void* to, const void* from, int bytes, Barrier& barrier) {
  constexpr u64 EVICT_FIRST = 0x12f0000000000000;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(EVICT_FIRST)
      : "memory");
}
