// One warp's tensor core instructions.
//
// They work on cores: 8 x 8 matrices of which lane 4g + t holds row g, columns 2t and 2t + 1. In memory a
// core of f16 is 128 bytes in a row, which is one word from each bank.
#pragma once

#include "arch/warp.cuh"

constexpr int CORE = 8;
constexpr int CORE_BYTES = CORE * CORE * sizeof(half);
// The length of the dot products in one instruction.
constexpr int MMA_DEPTH = 16;

// The g and the t of this lane.
inline int core_row() { return lane_index() / 4; }
inline int quad_lane() { return lane_index() % 4; }

// The left operand, 16 x 16: the top left, bottom left, top right and bottom right cores.
struct Fragment {
  half2 cores[4];
};

// sums (16 x 8: two numbers of the top core, two of the bottom one) += a (16 x 16) * b (16 x 8).
// b comes as the two cores of its transpose.
inline void mma(float* sums, const Fragment& a, half2 b0, half2 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.cores[0].bits), "r"(a.cores[1].bits), "r"(a.cores[2].bits), "r"(a.cores[3].bits), "r"(b0.bits),
        "r"(b1.bits));
}

inline half2 transpose(half2 core) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(core.bits));
  return core;
}

// Loads a 16 x 16 matrix from shared memory: two cores at `top_left`, and two more `stride` bytes on.
template <bool TRANSPOSE_CORES>
inline Fragment load_cores(const u8* top_left, int stride) {
  const int lane = lane_index();
  const u32 row = shared_address(top_left) + lane / 8 % 2 * stride + lane / 16 * CORE_BYTES + lane % 8 * 16;
  Fragment f;
  if constexpr (TRANSPOSE_CORES) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.cores[0].bits), "=r"(f.cores[1].bits), "=r"(f.cores[2].bits), "=r"(f.cores[3].bits)
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.cores[0].bits), "=r"(f.cores[1].bits), "=r"(f.cores[2].bits), "=r"(f.cores[3].bits)
                 : "r"(row));
  }
  return f;
}
