// The MoE kernels that follow the grouped GEMM: they un-permute the experts' outputs back to their tokens.
//
// Maths:  Combine adds up a token's outputs in the order of their ranks, each times its routing weight.
// Layout: moe/outputs.cuh in, rows of f32 out.
// Grid:   a block for each ELEMENTWISE_COLUMNS columns of a row.
// Limit:  memory bandwidth.
#pragma once

#include "elementwise.cuh"
#include "moe/addends.cuh"
#include "moe/outputs.cuh"
#include "moe/slots.cuh"

// Lays each token's top-k outputs side by side in one row, without adding them up.
struct Unsort {
  OutputRows rows;
  SortedOutputs outputs;
  int expert_width, top_k;

  void run() const {
    rows.fill([&](i64 token, int column) {
      const int own = column % expert_width;
      const float2 pair = outputs.at(token * top_k + column / expert_width, own & ~1);
      return own % 2 ? pair.y : pair.x;
    });
  }
};

// Multiplies each assignment's output by its expert's factor.
struct ScaleByExpert {
  OutputRows rows;
  const float* x;
  const float* routes;
  const float* factors;
  int expert_width, top_k;

  void run() const {
    rows.fill([&](i64 token, int column) {
      const int expert = routes[2 * token * top_k + column / expert_width];
      return x[token * rows.width + column] * __ldg(factors + expert);
    });
  }
};

// Computes each token's weighted sum of its experts' outputs, and adds the addends.
template <int TOP_K, class Outputs>
struct Combine {
  ToCombined out;
  Outputs outputs;
  const float* routes;  // see moe/route.cuh
  ExpertSlots slots;

  void run() const {
    static_assert(ELEMENTWISE_COLUMNS == 4 * THREADS);
    pdl_launch_dependents();
    const int blocks = ceil_div(out.width, ELEMENTWISE_COLUMNS);
    const int token = blockIdx.x / blocks;
    const int first = blockIdx.x % blocks * ELEMENTWISE_COLUMNS + 2 * threadIdx.x;
    const int columns[] = {first, first + 2 * THREADS};
    pdl_wait();
    const auto store_first = out.for_gemv(columns[0], token), store_second = out.for_gemv(columns[1], token);
    float2 sums[2] = {};
#pragma unroll 8
    for (int rank = 0; rank < TOP_K; ++rank) {
      const float* assignment = routes + 2 * i64(token) * TOP_K + rank;
      const float weight = slots.weight(assignment[0], assignment[TOP_K]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 pair = outputs.at(i64(token) * TOP_K + rank, min(columns[i], int(out.width) - 1) & ~1);
        sums[i] = {sums[i].x + weight * pair.x, sums[i].y + weight * pair.y};
      }
    }
    store_first(sums[0]);
    store_second(sums[1]);
  }
};
