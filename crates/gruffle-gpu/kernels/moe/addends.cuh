// What is added to a token's combined experts: the residual, and the output of a shared expert.
#pragma once

#include "common/activation.cuh"
#include "platform/store.cuh"

struct Addends {
  const float* residual;     // null without a residual
  const float* shared;       // null without a shared expert
  const float* gate_logits;  // each token's logit of a sigmoid gate on the shared expert, or null
  const float* gate_scale;   // the one factor that multiplies the gate

  float at(i64 token, int column, i64 width) const {
    const i64 index = token * width + column;
    const float logit = gate_logits ? gate_logits[token] : 0;
    // As in any router, a logit that is not finite makes the weight NaN.
    const float gate = gate_logits ? *gate_scale * sigmoid(logit) + (logit - logit) : 1;
    return (residual ? residual[index] : 0) + (shared ? shared[index] * gate : 0);
  }
};

// The epilogue of a GEMV with a CombineSelector, and of Combine.
struct ToCombined {
  float* rows;
  i64 width;
  Addends addends;

  auto for_gemv(int row, int token) const {
    const auto added = [&](int column) { return addends.at(token, min(column, int(width) - 1), width); };
    const float2 others = {added(row), added(row + 1)};
    return [=, this](float2 acc) {
      store_if(row < width, rows + token * width + row, others.x + acc.x);
      store_if(row + 1 < width, rows + token * width + row + 1, others.y + acc.y);
    };
  }
};
