// Hopper's instructions other than wgmma: TMA bulk copies, mbarriers, named barriers and more f16 arithmetic.
#pragma once

#include "arch/f16.cuh"
#include "arch/sync.cuh"

template <class T>
inline T* shared_pointer(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Transposes a core matrix of f16 across the warp's registers: see arch/fragment.cuh.
inline half2 transpose(half2 core_matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(core_matrix.bits));
  return core_matrix;
}

// Broadcasts one element of a pair to both halves. The assembler folds this into the next instruction.
inline half2 broadcast(half2 pair, int index) {
  if (index == 0) {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(pair.bits));
  } else {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(pair.bits));
  }
  return pair;
}

inline half2 multiply_add(half2 a, half2 b, half2 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a.bits) : "r"(b.bits), "r"(c.bits));
  return a;
}

// Waits at the named barrier `id` until `threads` threads have arrived. Barrier 0 belongs to __syncthreads.
inline void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Arrives at the named barrier `id` without waiting.
inline void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders this thread's accesses to shared memory before those of the async proxy: TMA and wgmma.
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier in shared memory. Its phase ends when all expected threads and TMA bytes have arrived.
struct MBarrier {
  u64 state;

  void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives once all the copies that this thread has started by cp.async are complete.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  void arrive_expect_tx(int bytes) {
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

// Starts a 1D TMA bulk copy from global to shared memory. The addresses and the size are multiples of 16.
inline void tma_load(void* to, const void* from, int bytes, MBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Starts a TMA bulk copy of bytes that are read once. L2 evicts them first, and so keeps the activations.
inline void tma_load_evict_first(void* to, const void* from, int bytes, MBarrier& barrier) {
  constexpr u64 EVICT_FIRST = 0x12f0000000000000;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(EVICT_FIRST)
      : "memory");
}
