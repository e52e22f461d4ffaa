// Ordering between blocks, for split-K and split-KV reductions, and between kernels (PDL, in
// platform/sync.cuh).
#pragma once

#include "arch/warp.cuh"
#include "platform/sync.cuh"

// Returns true in the last of `warps` warps to call it, which then sees all that the others wrote before. No
// warp waits for another, so their blocks need not be resident together. The counter is left at zero.
inline bool is_last_warp(u32* counter, int warps) {
  u32 before = ~0u;
  sync_warp();
  elect_one([&] { before = count_arrival(counter, warps - 1); });
  return warp_any(before == warps - 1);
}
