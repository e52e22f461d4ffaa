// The MoE router's top-k gating, as the program's Route op defines it.
//
// Maths:  an expert's rank is the number of experts with a higher biased score, so top-k needs no sort. The
//         bias only affects the selection, not the routing weights.
// Layout: rows of logits in. An output row has the top-k experts' indices, as f32, and then their weights.
// Grid:   a block for each token, and a thread for each expert.
// Limit:  latency.
#pragma once

#include "arch/sync.cuh"
#include "common/activation.cuh"
#include "common/radix_key.cuh"
#include "common/reduce.cuh"

enum class Scoring { Softmax, Sigmoid, NormalisedSigmoid };

template <Scoring SCORING>
struct Route {
  float* out;
  const float* logits;
  const float* biases;
  const float* scales;
  int experts, top_k;

  void run() const {
    __shared__ u64 keys[THREADS];
    __shared__ float top_scores[THREADS];
    pdl_launch_dependents();
    const int expert = min(int(threadIdx.x), experts - 1);
    const float bias = biases[expert];
    const float scale = scales[expert];
    pdl_wait();
    const float logit = logits[i64(blockIdx.x) * experts + expert];
    const float score = SCORING == Scoring::Softmax ? logit : sigmoid(logit);
    // The sort keys are distinct integers, so even NaN has one rank. Of equal scores the lower index wins.
    const u64 key = keys[threadIdx.x] = u64(radix_key(score + bias)) << 32 | ~threadIdx.x;
    const bool any_non_finite = __syncthreads_or(!is_finite(logit));
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < experts; ++other) rank += keys[other] > key;
    const bool is_selected = threadIdx.x < experts && rank < top_k;
    if (is_selected) top_scores[rank] = score;
    __syncthreads();
    if (!is_selected) return;

    float sum = 0;
    for (int i = 0; i < top_k; ++i) {
      sum += SCORING == Scoring::Softmax ? fast_exp2((top_scores[i] - score) * LOG2_E) : top_scores[i];
    }
    const float weight =
        SCORING == Scoring::Sigmoid ? score : (SCORING == Scoring::Softmax ? 1 : score) / sum;
    float* row = out + i64(blockIdx.x) * 2 * top_k;
    row[rank] = expert;
    // A logit that is not finite makes all the token's weights NaN, so that the fault is not lost.
    row[top_k + rank] = any_non_finite ? __uint_as_float(~0u) : scale * weight;
  }
};
