// The tier for Turing, whose mma.sync is one core matrix deep, and for int8 also one core matrix tall. Each
// MMA of arch/fragment.cuh therefore takes two or four instructions.
#pragma once

#include "arch/tiers/register_copy.cuh"
#include "arch/tiers/scalar_floats.cuh"
#include "arch/tiers/tensor_fragments.cuh"

inline void mma(float* acc, const FragmentA& a, const FragmentB& b) {
  mma_m16n8k8_f16(acc, a.cores[0], a.cores[1], b.regs.at[0]);
  mma_m16n8k8_f16(acc, a.cores[2], a.cores[3], b.regs.at[1]);
}

inline void mma(int* acc, const FragmentA& a, const FragmentB& b, int k_half) {
  mma_m8n8k16_s8(acc, a.cores[2 * k_half], b.regs.at[k_half]);
  mma_m8n8k16_s8(acc + 2, a.cores[2 * k_half + 1], b.regs.at[k_half]);
}

inline void mma(int* acc, const FragmentA& a, const FragmentB& b) {
  mma(acc, a, b, 0);
  mma(acc, a, b, 1);
}
