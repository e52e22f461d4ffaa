// The chunked scan's matrix products, by each crew's own MMAs. recurrent/wgmma_product.cuh has the same interface.
#pragma once

#include "recurrent/chunk.cuh"

struct CrewProduct {
  static constexpr bool IS_ASYNC = false;

  // Call this between copying operands to shared memory and the barrier before their use.
  static void publish() {}

  // Starts acc += a * b for one k-step. The columns of b before `first_tile` are zeros. Without `accumulate` the old
  // accumulators count as zero.
  template <int A_TERMS, int B_TERMS, int N_TILES, Major MAJOR>
  static __forceinline__ void add(float (&acc)[N_TILES][4], Fragment (&a)[2], TermOperand<MAJOR> b,
                                  bool accumulate, int first_tile = 0) {
    const FragmentA terms[] = {FragmentA(a[HIGH]), FragmentA(a[LOW])};
#pragma unroll
    for (int n_tile = first_tile; n_tile < N_TILES; ++n_tile) {
      for (float& sum : acc[n_tile]) sum = accumulate ? sum : 0;
      mma_terms<A_TERMS, B_TERMS>(acc[n_tile], terms, b.from(0, n_tile));
    }
  }

  // Waits for the last `add` to `acc`, after which PENDING others were started.
  template <int PENDING = 0>
  static void wait(auto&) {}
};
