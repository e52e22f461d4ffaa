// Warp-wide primitives on AMD's GPUs, where a warp is a wavefront. Every lane must make each call.
#pragma once

#include "arch/types.cuh"

// The host reads LANES from the device. It must match the compiler's default for the architecture.
#ifdef __GFX9__
static_assert(LANES == 64);
#else
static_assert(LANES == 32);
#endif

// A wavefront runs in lockstep, so this only keeps the compiler from moving accesses to memory across it.
inline void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__forceinline__ void elect_one(auto work) {
  if (threadIdx.x % LANES == 0) work();
  sync_warp();
}

// Returns the value of any lane of the wavefront, moving it a word at a time.
template <class T>
inline T permute(T value, int lane) {
  auto words = __builtin_bit_cast(Words<sizeof(T) / 4>, value);
  for (u32& word : words.at) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
  return __builtin_bit_cast(T, words);
}

template <class T>
inline T shuffle_xor(T value, int mask) {
  return permute(value, threadIdx.x % LANES ^ mask);
}

template <int WIDTH = LANES, class T>
inline T shuffle(T value, int index) {
  return permute(value, threadIdx.x % LANES / WIDTH * WIDTH + (index & (WIDTH - 1)));
}

inline bool warp_any(bool condition) { return __any(condition); }

inline u32 warp_max(u32 value) {
  for (int mask = LANES / 2; mask > 0; mask /= 2) value = max(value, shuffle_xor(value, mask));
  return value;
}
