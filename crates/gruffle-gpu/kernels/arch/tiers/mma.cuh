// The tier for Ampere and later. Each MMA of arch/fragment.cuh is one mma.sync, and copies use cp.async,
// which bypasses the registers.
#pragma once

#include "arch/tiers/tensor_fragments.cuh"

inline void mma(float* acc, const FragmentA& a, const FragmentB& b) {
  mma_m16n8k16_f16(acc, a.cores, b.regs.at[0], b.regs.at[1]);
}

inline void mma(int* acc, const FragmentA& a, const FragmentB& b) {
  mma_m16n8k32_s8(acc, a.cores, b.regs.at[0], b.regs.at[1]);
}

inline void mma(int* acc, const FragmentA& a, const FragmentB& b, int k_half) {
  mma_m16n8k16_s8(acc, a.cores[2 * k_half], a.cores[2 * k_half + 1], b.regs.at[k_half]);
}

struct FloatFragmentA {
  float upper, lower;
};

inline void mma(float* acc, const FloatFragmentA& a, const float (&b)[4][CORE_MATRIX]) {
  mma_m16n8k4_tf32(acc, __float_as_uint(a.upper), __float_as_uint(a.lower),
                   __float_as_uint(b[quad_lane()][fragment_row()]));
}

template <int BYTES, int COPIERS>
struct AsyncCopy {
  AsyncCopy() = default;

  AsyncCopy(u8* to, const u8* from, int bytes = BYTES) {
    const int first = threadIdx.x % COPIERS * 16;
    to += first;
    from += first;
    bytes -= first;
#pragma unroll
    for (int offset = 0; offset < BYTES; offset += 16 * COPIERS) {
      if (offset < bytes) cp_async(to + offset, from + offset);
    }
  }

  void finish() const { cp_async_commit(); }
};

template <int PENDING>
inline void wait_for_copies() {
  cp_async_wait<PENDING>();
}
