// Samples tokens from logits by the Gumbel-max trick, as gruffle-core's `SampleParams` defines it.
//
// Maths:  top-k, top-p and min-p are thresholds on the logit. Bisection finds the first two, so nothing is
//         sorted. The token is the argmax of logit / temperature plus Gumbel noise, over the logits that
//         pass. Probability masses are summed in fixed point, so the order of the additions does not matter.
// Layout: rows of f32, which the biases and penalties change in place.
// Grid:   a block for each sample. One pass finds the largest logit. If there are thresholds to find, a
//         second pass copies the few logits that could pass to shared memory.
// Limit:  how fast one SM reads a row from the L2 cache.
#pragma once

#include "arch/sync.cuh"
#include "common/radix_key.cuh"
#include "common/reduce.cuh"
#include "common/step.cuh"

// One token's logit bias, and how often the token occurs in the penalty window.
struct LogitAdjustment {
  u32 token, count;
  float bias;
};

struct SampleParams {
  u64 key;         // the seed of the Gumbel noise
  int row;         // the row of the logits
  int last_token;  // the index in the step of a token that the penalties count too, or NO_ROW
  ListRef adjustments;
  float temperature;
  u32 top_k;
  float top_p, log_min_p;
  float repeat_penalty, frequency_penalty, presence_penalty;
  u32 unused;
};

// A running argmax. Of equal scores the lowest token id wins.
struct ArgMax {
  float score = -FLOAT_MAX;
  u32 token = 0;

  void update(float other, u32 other_token) {
    if (other > score || (other == score && other_token < token)) {
      score = other;
      token = other_token;
    }
  }

  // Reduces over the block, with the score and the token packed into one ordered integer.
  ArgMax over_block() const {
    const u64 best = reduce_block(u64(radix_key(score)) << 32 | ~token, Max{});
    return {from_radix_key(best >> 32), ~u32(best)};
  }
};

// The logits that can still be sampled, with their tokens: a whole row, or a shortlist.
struct Candidates {
  const float* logits;
  const u32* tokens;  // null for a whole row
  int count;

  __forceinline__ void for_each(auto visit) const {
    constexpr int LOAD_BATCH = 16;
    int i = threadIdx.x;
    for (; i + (LOAD_BATCH - 1) * THREADS < count; i += LOAD_BATCH * THREADS) {
      float batch[LOAD_BATCH];
#pragma unroll
      for (int j = 0; j < LOAD_BATCH; ++j) batch[j] = logits[i + j * THREADS];
#pragma unroll
      for (int j = 0; j < LOAD_BATCH; ++j) visit(batch[j], i + j * THREADS);
    }
#pragma unroll 4
    for (; i < count; i += THREADS) visit(logits[i], i);
  }

  u32 token(int index) const { return tokens ? tokens[index] : index; }

  // The block's sum of `weight(logit)` over the logits that are at least `floor`.
  __forceinline__ auto sum_from(float floor, auto weight) const {
    decltype(weight(floor)) sum = 0;
    for_each([&](float logit, int) { sum += logit >= floor ? weight(logit) : 0; });
    return reduce_block(sum, Plus{});
  }
};

// Finds the largest float in [low, high] that satisfies the monotonic predicate `holds`. `low` must do so.
inline float bisect(float low, float high, auto holds) {
  u32 from = radix_key(low), to = radix_key(high);
  while (from < to) {
    const u32 middle = to - (to - from) / 2;
    if (holds(from_radix_key(middle))) {
      from = middle;
    } else {
      to = middle - 1;
    }
  }
  return from_radix_key(from);
}

struct Sample {
  const StepHeader* step;
  float* logits;
  const u32* ids;  // the ids of the step's input tokens
  u32* sampled;
  i64 vocabulary;

  void run() const {
    if (blockIdx.x >= step->samples.count) return pdl_wait();
    const SampleParams params = step->at<SampleParams>(step->samples.offset)[blockIdx.x];
    pdl_wait();
    float* row = logits + params.row * vocabulary;
    adjust(params, row);

    Candidates candidates = {row, nullptr, int(vocabulary)};
    ArgMax thread_best;
    float poison = 0;  // becomes NaN if a logit is not finite
    candidates.for_each([&](float logit, int token) {
      poison += 0 * logit;
      if (logit > thread_best.score) thread_best = {logit, u32(token)};
    });
    if (poison != 0) step->results->non_finite_logits = 1;
    ArgMax best = thread_best.over_block();

    if (params.temperature != 0) {
      const float max_logit = best.score;
      const float floor =
          fmaxf(threshold(params, candidates, thread_best.score, max_logit), max_logit + params.log_min_p);
      best = {};
      candidates.for_each([&](float logit, int index) {
        const u32 token = candidates.token(index);
        const float score = (logit - max_logit) / params.temperature;
        if (logit >= floor && score > -NOISE_RANGE) best.update(score + gumbel(params.key, token), token);
      });
      best = best.over_block();
    }
    if (threadIdx.x == 0) sampled[blockIdx.x] = step->results->tokens()[blockIdx.x] = best.token;
  }

 private:
  static constexpr int SHORTLIST = 4096;
  // The Gumbel noise lies between -3 and 45, so a score further than this below the maximum never wins.
  static constexpr float NOISE_RANGE = 48;

  // A token's Gumbel noise, from SplitMix64 with the token id as its counter.
  static __noinline__ float gumbel(u64 key, u32 token) {
    u64 x = key + (token + 1ull) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    const float uniform = float((x ^ x >> 31) | 1) * (1.0f - 0x1p-23f) * 0x1p-64f;
    return -logf(-log1pf(-uniform));
  }

  // Applies the logit biases, and the repeat, frequency and presence penalties.
  __forceinline__ void adjust(const SampleParams& params, float* row) const {
    const u32 last = params.last_token == NO_ROW ? ~0u : ids[params.last_token];
    const auto apply = [&](LogitAdjustment adjustment) {
      const u32 count = adjustment.count + (adjustment.token == last);
      float logit = row[adjustment.token];
      if (!is_finite(logit)) return;
      logit += adjustment.bias;
      if (count > 0) {
        logit = logit > 0 ? logit / params.repeat_penalty : __fmul_rn(logit, params.repeat_penalty);
        logit -= __fmul_rn(count, params.frequency_penalty) + params.presence_penalty;
      }
      // A banned token's logit stays finite, because a non-finite logit is reported as the model's fault.
      row[adjustment.token] = fminf(fmaxf(logit, -FLOAT_MAX), FLOAT_MAX);
    };
    bool has_last = false;
    for (int i = threadIdx.x; i < params.adjustments.count; i += THREADS) {
      const LogitAdjustment adjustment = step->at<LogitAdjustment>(params.adjustments.offset)[i];
      has_last |= adjustment.token == last;
      apply(adjustment);
    }
    if (!__syncthreads_or(has_last) && threadIdx.x == 0 && last < vocabulary) apply({last, 0, 0});
    __syncthreads();
  }

  // Returns the least logit that passes top-k and top-p, and narrows `candidates` to a shortlist if it can.
  static __forceinline__ float threshold(const SampleParams& params, Candidates& candidates, float thread_max,
                                         float max_logit) {
    const bool has_top_k = params.top_k > 0 && params.top_k < candidates.count;
    const bool has_top_p = params.top_p < 1;
    const auto mass = [&](float logit) { return u64(__expf(logit - max_logit) * 0x1p40f); };
    float floor = -FLOAT_MAX;
    u64 total_mass;
    if (has_top_k) {
      // The k-th largest of the threads' maxima is a cheap lower bound on the k-th largest logit.
      if (params.top_k <= THREADS) {
        floor = bisect(floor, max_logit,
                       [&](float x) { return __syncthreads_count(thread_max >= x) >= params.top_k; });
        shortlist(candidates, floor);
      }
      floor = bisect(floor, max_logit, [&](float x) {
        return candidates.sum_from(x, [](float) { return 1u; }) >= params.top_k;
      });
      if (has_top_p) total_mass = candidates.sum_from(floor, mass);
    } else if (has_top_p) {
      total_mass = candidates.sum_from(floor, mass);
      // All logits below this floor together have less mass than top-p leaves out.
      floor = max_logit + __logf((1 - params.top_p) / (2.0f * candidates.count));
      shortlist(candidates, floor);
    }
    if (!has_top_p) return floor;
    const double needed = double(params.top_p) * total_mass;
    return bisect(floor, max_logit, [&](float x) { return candidates.sum_from(x, mass) >= needed; });
  }

  // Compacts the candidates that are at least `floor` into shared memory, unless they are too many.
  static __forceinline__ void shortlist(Candidates& candidates, float floor) {
    __shared__ float logits[SHORTLIST];
    __shared__ u32 tokens[SHORTLIST];
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    candidates.for_each([&](float logit, int token) {
      if (logit < floor) return;
      const int index = atomicAdd(&count, 1);
      if (index < SHORTLIST) {
        logits[index] = logit;
        tokens[index] = token;
      }
    });
    __syncthreads();
    if (count <= SHORTLIST) candidates = {logits, tokens, count};
  }
};
