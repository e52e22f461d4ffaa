// Reductions over lanes and over a block. Their order is fixed, so repeats give the same bits.
#pragma once

#include "arch/warp.cuh"

struct Plus {
  auto operator()(auto a, auto b) const { return a + b; }
};

struct Larger {
  auto operator()(auto a, auto b) const { return max(a, b); }
};

// Combines the lanes that are a multiple of STRIDE apart in each run of WIDTH, and gives each the result.
template <int WIDTH = LANES, int STRIDE = 1, class T>
inline T reduce_lanes(T value, auto combine) {
#pragma unroll
  for (int mask = WIDTH / 2; mask >= STRIDE; mask /= 2) value = combine(value, exchange(value, mask));
  return value;
}

// The same for all threads of the block.
template <int STRIDE = 1, class T>
inline T reduce_block(T value, auto combine) {
  constexpr int PARTS = THREADS / LANES * STRIDE;
  static_assert((PARTS & (PARTS - 1)) == 0 && PARTS <= LANES);
  __shared__ T of_warps[PARTS];
  value = reduce_lanes<LANES, STRIDE>(value, combine);
  __syncthreads();
  if (lane_index() < STRIDE) of_warps[threadIdx.x / LANES * STRIDE + lane_index()] = value;
  __syncthreads();
  return reduce_lanes<PARTS, STRIDE>(of_warps[lane_index() % PARTS], combine);
}
