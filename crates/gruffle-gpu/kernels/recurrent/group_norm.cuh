// An RMS norm of each group of SIZE columns, with an optional gate after it (a gated RMS norm).
//
// Maths:  out = x * weight / sqrt(mean(x^2) + epsilon), times the SiLU of the gate if there is one.
// Layout: contiguous rows of f32.
// Grid:   a warp for each short group, and a block for each long one.
// Limit:  memory bandwidth.
#pragma once

#include "arch/sync.cuh"
#include "common/activation.cuh"
#include "common/reduce.cuh"

template <int SIZE>
struct GroupNorm {
  float* out;
  const float* x;
  const float* gates;  // null without a gate
  const float* weights;
  i64 all_groups;  // the groups in all rows together
  int row_groups;  // the groups in one row
  float epsilon;

  static constexpr int GROUP_THREADS = SIZE <= THREADS ? LANES : THREADS;
  static constexpr int PER_THREAD = ceil_div(SIZE, GROUP_THREADS);

  void run() const {
    pdl_launch_dependents();
    const i64 group = i64(blockIdx.x) * (THREADS / GROUP_THREADS) + threadIdx.x / GROUP_THREADS;
    const int first = threadIdx.x % GROUP_THREADS;
    const auto exists = [&](int i) {
      return group < all_groups && (SIZE % GROUP_THREADS == 0 || first + i * GROUP_THREADS < SIZE);
    };
    float values[PER_THREAD], factors[PER_THREAD];
    float sum_of_squares = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      factors[i] = exists(i) ? __ldg(weights + group % row_groups * SIZE + first + i * GROUP_THREADS) : 0;
    pdl_wait();

    const i64 start = group * SIZE + first;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) values[i] = exists(i) ? x[start + i * GROUP_THREADS] : 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD && gates; ++i)
      factors[i] *= activate<Silu>(exists(i) ? gates[start + i * GROUP_THREADS] : 0);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) sum_of_squares += values[i] * values[i];
    sum_of_squares =
        GROUP_THREADS == LANES ? reduce_lanes(sum_of_squares, Plus{}) : reduce_block(sum_of_squares, Plus{});
    const float inv_rms = rsqrtf(sum_of_squares / SIZE + epsilon);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      if (exists(i)) out[start + i * GROUP_THREADS] = values[i] * inv_rms * factors[i];
    }
  }
};
