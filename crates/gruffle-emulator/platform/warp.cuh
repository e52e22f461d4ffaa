// Warp-wide primitives, emulated. Every lane of the warp must make each call.
#pragma once

#include "arch/types.cuh"

inline void sync_warp() { emulator::count(emulator::Instruction::SYNC_WARP, false); }

inline void elect_one(auto work) {
  if (threadIdx.x % LANES == 0) work();
  sync_warp();
}

template <class T>
EMULATOR_CALL T permute(T value, u32 lane) {
  static_assert(sizeof(T) <= sizeof(u64));
  emulator::Registers registers = {.index = lane};
  __builtin_memcpy(&registers.wide, &value, sizeof value);
  emulator::host.meet(emulator::Instruction::SHUFFLE, &registers);
  __builtin_memcpy(&value, &registers.wide, sizeof value);
  return value;
}

template <class T>
inline T shuffle_xor(T value, int mask) {
  return permute(value, threadIdx.x % LANES ^ mask);
}

template <int WIDTH = LANES, class T>
inline T shuffle(T value, int index) {
  static_assert(WIDTH <= LANES && (WIDTH & (WIDTH - 1)) == 0);
  return permute(value, threadIdx.x % LANES / WIDTH * WIDTH + u32(index) % WIDTH);
}

inline bool warp_any(bool condition) { return emulator::count(emulator::Instruction::VOTE, condition); }

inline u32 warp_max(u32 value) {
  for (int mask = LANES / 2; mask > 0; mask /= 2) value = max(value, shuffle_xor(value, mask));
  return value;
}
