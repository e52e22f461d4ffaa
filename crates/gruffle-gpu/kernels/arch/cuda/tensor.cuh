// The instructions of the tiers with tensor cores, as the PTX manual names them. Each MMA adds to `acc`.
//
// The integer MMAs have separate input and output registers. Many accumulators start from one magic number,
// which would otherwise be copied for each.
#pragma once

#include "platform/scalar.cuh"

// Turing introduced the instructions below.

inline u32 sub_f16x2(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

inline u32 mul_f16x2(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

inline void mma_m16n8k8_f16(float* acc, u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a0), "r"(a1), "r"(b));
}

inline void mma_m8n8k16_s8(int* acc, u32 a, u32 b) {
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%4, %5};"
      : "=r"(acc[0]), "=r"(acc[1])
      : "r"(a), "r"(b), "r"(acc[0]), "r"(acc[1]));
}

// Loads two core matrices of 16-bit elements. Each of the first 16 lanes points at a row in shared memory.
template <bool TRANSPOSE>
inline Words<2> ldmatrix_x2(const u8* row) {
  Words<2> loaded;
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(loaded.at[0]), "=r"(loaded.at[1])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(loaded.at[0]), "=r"(loaded.at[1])
                 : "r"(shared_address(row)));
  }
  return loaded;
}

// Ampere introduced the instructions below.

inline void mma_m16n8k16_f16(float* acc, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// As tf32, only the upper 19 bits of each f32 operand count.
inline void mma_m16n8k4_tf32(float* acc, u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a0), "r"(a1), "r"(b));
}

inline void mma_m16n8k16_s8(int* acc, u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
      : "=r"(acc[0]), "=r"(acc[1]), "=r"(acc[2]), "=r"(acc[3])
      : "r"(a0), "r"(a1), "r"(b), "r"(acc[0]), "r"(acc[1]), "r"(acc[2]), "r"(acc[3]));
}

inline void mma_m16n8k32_s8(int* acc, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%10, %11, %12, %13};"
      : "=r"(acc[0]), "=r"(acc[1]), "=r"(acc[2]), "=r"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(acc[0]), "r"(acc[1]), "r"(acc[2]),
        "r"(acc[3]));
}

// Starts a copy of 16 bytes from global to shared memory.
inline void cp_async(u8* to, const u8* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are in flight.
template <int PENDING>
inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
