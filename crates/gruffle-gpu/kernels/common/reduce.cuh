// Warp and block reductions. Their order is fixed, so results are deterministic.
#pragma once

#include "arch/warp.cuh"

struct Plus {
  auto operator()(auto a, auto b) const { return a + b; }
};

struct Max {
  auto operator()(auto a, auto b) const { return max(a, b); }
};

// Several sums that are reduced together.
template <int N>
struct Sums {
  float at[N];

  Sums operator+(Sums other) const {
#pragma unroll
    for (int i = 0; i < N; ++i) other.at[i] += at[i];
    return other;
  }

  friend Sums shuffle_xor(Sums sums, int mask) {
#pragma unroll
    for (float& sum : sums.at) sum = ::shuffle_xor(sum, mask);
    return sums;
  }
};

// A butterfly all-reduce over the lanes that are a multiple of STRIDE apart, in each segment of WIDTH lanes.
template <int WIDTH = LANES, int STRIDE = 1, class T>
inline T reduce_lanes(T value, auto combine) {
#pragma unroll
  for (int mask = WIDTH / 2; mask >= STRIDE; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// An exclusive prefix sum over the warp.
inline int sum_of_earlier_lanes(int own) {
  int sum = own;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const int earlier = shuffle(sum, max(lane_index() - distance, 0));
    if (lane_index() >= distance) sum += earlier;
  }
  return sum - own;
}

// An all-reduce over the block's threads that are a multiple of STRIDE apart. Every thread must call it.
template <int STRIDE = 1, class T>
inline T reduce_block(T value, auto combine) {
  constexpr int PARTIALS = THREADS / LANES * STRIDE;
  static_assert((PARTIALS & (PARTIALS - 1)) == 0 && PARTIALS <= LANES);
  __shared__ T partials[PARTIALS];
  value = reduce_lanes<LANES, STRIDE>(value, combine);
  __syncthreads();
  if (lane_index() < STRIDE) partials[threadIdx.x / LANES * STRIDE + lane_index()] = value;
  __syncthreads();
  return reduce_lanes<PARTIALS, STRIDE>(partials[lane_index() % PARTIALS], combine);
}
