// The MoE kernels that follow the grouped GEMM: they un-permute the experts' outputs back to their tokens.
//
// Maths:  Combine adds up a token's outputs in the order of their ranks, each times its routing weight.
// Layout: rows of f32. The experts' outputs are sorted as by moe/sort.cuh, or else are in assignment order.
// Grid:   a block for each ELEMENTWISE_COLUMNS columns of a row.
// Limit:  memory bandwidth.
#pragma once

#include "elementwise.cuh"
#include "moe/addends.cuh"

// The results of a grouped GEMM, with a row for each assignment (a token-expert pair).
struct ExpertOutputs {
  const float* outputs;
  const int* sorted_rows;  // each assignment's row; null if the outputs are in assignment order
  const float* routes;     // the output of Route: see moe/route.cuh
  int width, top_k;

  float at(i64 token, int rank, int column) const {
    const i64 assignment = token * top_k + rank;
    const i64 row = sorted_rows ? sorted_rows[assignment] : assignment;
    return outputs[row * width + column];
  }
};

// Lays each token's top-k outputs side by side in one row, without adding them up.
struct Unsort {
  OutputRows rows;
  ExpertOutputs outputs;

  void run() const {
    rows.fill([&](int token, int column) {
      return outputs.at(token, column / outputs.width, column % outputs.width);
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
template <int TOP_K>
struct Combine {
  OutputRows rows;
  ExpertOutputs outputs;
  Addends addends;

  void run() const {
    rows.fill([&](i64 token, int column) {
      const float* routing_weights = outputs.routes + (2 * token + 1) * TOP_K;
      float sum = 0;
#pragma unroll 8
      for (int rank = 0; rank < TOP_K; ++rank) sum += routing_weights[rank] * outputs.at(token, rank, column);
      return addends.at(token, column, rows.width) + sum;
    });
  }
};
