// Reductions over lanes and over a block. Their order is fixed, so repeats give the same bits.
#pragma once

#include "arch/warp.cuh"

struct Plus {
  auto operator()(auto a, auto b) const { return a + b; }
};

struct Larger {
  auto operator()(auto a, auto b) const { return max(a, b); }
};

// Combines each run of WIDTH lanes, and gives all of them the result.
template <int WIDTH = LANES, class T>
inline T reduce_lanes(T value, auto combine) {
#pragma unroll
  for (int mask = WIDTH / 2; mask > 0; mask /= 2) value = combine(value, exchange(value, mask));
  return value;
}

// Combines all threads of the block, and gives all of them the result.
template <class T>
inline T reduce_block(T value, auto combine) {
  constexpr int WARPS = THREADS / LANES;
  static_assert((WARPS & (WARPS - 1)) == 0);
  __shared__ T of_warps[WARPS];
  value = reduce_lanes(value, combine);
  __syncthreads();
  if (lane_index() == 0) of_warps[threadIdx.x / LANES] = value;
  __syncthreads();
  return reduce_lanes<WARPS>(of_warps[lane_index() % WARPS], combine);
}
