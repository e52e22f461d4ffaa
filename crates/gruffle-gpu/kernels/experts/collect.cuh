// Brings the experts' results back to their tokens.
//
// Maths:  each choice's part, plus its expert's bias. Combine adds them up by their shares, in their order.
// Layout: rows of f32. The parts lie as experts/sort.cuh lined them up, or else by choice.
// Split:  as in rowwise.cuh.
// Limit:  memory bandwidth.
#pragma once

#include "rowwise.cuh"

struct ExpertParts {
  const float* parts;
  const int* places;    // null if the parts lie by choice
  const float* biases;  // or null
  const float* routes;
  int width, chosen;

  float at(i64 token, int number, int column) const {
    const i64 choice = token * chosen + number, place = places ? places[choice] : choice;
    const float bias = biases ? biases[i64(routes[choice + token * chosen]) * width + column] : 0;
    return parts[place * width + column] + bias;
  }
};

struct Unsort {
  Rows rows;
  ExpertParts parts;

  void run() const {
    rows.fill(
        [&](int token, int column) { return parts.at(token, column / parts.width, column % parts.width); });
  }
};

// Multiplies each choice's part by its expert's factor.
struct ScaleParts {
  Rows rows;
  const float* x;
  const float* routes;
  const float* factors;
  int part_width, chosen;

  void run() const {
    rows.fill([&](i64 token, int column) {
      const int expert = routes[2 * token * chosen + column / part_width];
      return x[token * rows.width + column] * __ldg(factors + expert);
    });
  }
};

template <int CHOSEN>
struct Combine {
  Rows rows;
  ExpertParts parts;
  const float* residual;  // or null

  void run() const {
    rows.fill([&](i64 token, int column) {
      const float* shares = parts.routes + (2 * token + 1) * CHOSEN;
      float sum = 0;
#pragma unroll 8
      for (int number = 0; number < CHOSEN; ++number) sum += shares[number] * parts.at(token, number, column);
      return residual ? residual[token * rows.width + column] + sum : sum;
    });
  }
};
