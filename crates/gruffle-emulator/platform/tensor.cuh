// mma.sync, ldmatrix, cp.async and f16 arithmetic, emulated. Each fails on a tier whose GPUs lack it.
#pragma once

#include "platform/scalar.cuh"

namespace emulator {

inline void require_turing() { require(TIER >= MMA_TURING, "an instruction that came with Turing"); }
inline void require_ampere() { require(TIER >= MMA, "an instruction that came with Ampere"); }

template <int ACCS>
EMULATOR_CALL void mma(Instruction shape, void* acc, Words<4> a, Words<2> b) {
  const bool turing_has_it = shape == Instruction::MMA_M16N8K8_F16 || shape == Instruction::MMA_M8N8K16_S8;
  turing_has_it ? require_turing() : require_ampere();
  Registers registers = {.a = {a.at[0], a.at[1], a.at[2], a.at[3]}, .b = {b.at[0], b.at[1]}};
  __builtin_memcpy(registers.sums, acc, ACCS * sizeof(u32));
  host.meet(shape, &registers);
  __builtin_memcpy(acc, registers.sums, ACCS * sizeof(u32));
}

template <int MATRICES, bool TRANSPOSE>
EMULATOR_CALL Words<MATRICES> ldmatrix(const u8* row) {
  require_turing();
  Registers registers = {.wide = u64(row), .index = MATRICES};
  host.meet(TRANSPOSE ? Instruction::LOAD_MATRICES_TRANSPOSED : Instruction::LOAD_MATRICES, &registers);
  Words<MATRICES> loaded;
  __builtin_memcpy(&loaded, registers.a, sizeof loaded);
  return loaded;
}

inline u32 each_f16(u32 a, u32 b, auto combine) {
  require_turing();
  return round_f16x2(combine(widen_f16(a), widen_f16(b)), combine(widen_f16(a >> 16), widen_f16(b >> 16)));
}

}  // namespace emulator

EMULATOR_CALL u32 sub_f16x2(u32 a, u32 b) {
  return emulator::each_f16(a, b, [](float x, float y) { return x - y; });
}

EMULATOR_CALL u32 mul_f16x2(u32 a, u32 b) {
  return emulator::each_f16(a, b, [](float x, float y) { return x * y; });
}

inline void mma_m16n8k8_f16(float* acc, u32 a0, u32 a1, u32 b) {
  emulator::mma<4>(emulator::Instruction::MMA_M16N8K8_F16, acc, {a0, a1}, {b});
}

inline void mma_m8n8k16_s8(int* acc, u32 a, u32 b) {
  emulator::mma<2>(emulator::Instruction::MMA_M8N8K16_S8, acc, {a}, {b});
}

inline void mma_m16n8k16_f16(float* acc, const u32* a, u32 b0, u32 b1) {
  emulator::mma<4>(emulator::Instruction::MMA_M16N8K16_F16, acc, {a[0], a[1], a[2], a[3]}, {b0, b1});
}

inline void mma_m16n8k4_tf32(float* acc, u32 a0, u32 a1, u32 b) {
  emulator::mma<4>(emulator::Instruction::MMA_M16N8K4_TF32, acc, {a0, a1}, {b});
}

inline void mma_m16n8k16_s8(int* acc, u32 a0, u32 a1, u32 b) {
  emulator::mma<4>(emulator::Instruction::MMA_M16N8K16_S8, acc, {a0, a1}, {b});
}

inline void mma_m16n8k32_s8(int* acc, const u32* a, u32 b0, u32 b1) {
  emulator::mma<4>(emulator::Instruction::MMA_M16N8K32_S8, acc, {a[0], a[1], a[2], a[3]}, {b0, b1});
}

template <bool TRANSPOSE>
inline Words<2> ldmatrix_x2(const u8* row) {
  return emulator::ldmatrix<2, TRANSPOSE>(row);
}

EMULATOR_CALL void cp_async(u8* to, const u8* from) {
  emulator::require_ampere();
  emulator::require((u64(to) | u64(from)) % 16 == 0, "a misaligned asynchronous copy");
  emulator::host.start_copy(to, from);
}

inline void cp_async_commit() {
  emulator::require_ampere();
  emulator::host.commit_copies();
}

template <int PENDING>
inline void cp_async_wait() {
  emulator::require_ampere();
  emulator::host.land_copies(PENDING);
}
