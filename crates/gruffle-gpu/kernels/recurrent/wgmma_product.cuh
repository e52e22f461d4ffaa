// The chunked scan's matrix products by wgmma, for which a block's four crews read each operand only once.
// recurrent/crew_product.cuh describes the interface.
#pragma once

#include "arch/wgmma.cuh"
#include "recurrent/chunk.cuh"

struct WgmmaProduct {
  static constexpr bool IS_ASYNC = true;

  static void publish() { fence_proxy_async(); }

  template <int A_TERMS, int B_TERMS, int N_TILES, Major MAJOR>
  static __forceinline__ void add(float (&acc)[N_TILES][4], Fragment (&a)[2], TermOperand<MAJOR> b,
                                  bool accumulate, int = 0) {
    constexpr int N = N_TILES * CORE_MATRIX;
    const SmemDescriptor high(b.first, b.k_stride, b.n_stride);
    pin(a[HIGH]);
    if (A_TERMS > 1) pin(a[LOW]);
    wgmma_fence();
    wgmma<N, MAJOR>(acc[0], a[HIGH], high, accumulate);
    if (A_TERMS > 1) wgmma<N, MAJOR>(acc[0], a[LOW], high, true);
    if (B_TERMS > 1) wgmma<N, MAJOR>(acc[0], a[HIGH], high + b.term_stride, true);
    wgmma_commit();
  }

  template <int PENDING = 0>
  static void wait(auto& acc) {
    wgmma_wait<PENDING>();
    pin(acc);
  }
};
