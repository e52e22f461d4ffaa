// The first pass of sampling, which all SMs share: adjusts the logits, and finds the best of each group of them.
//
// Maths:  the mask, the logit biases and the penalties of gruffle-core's `SampleParams`.
// Layout: rows of f32, which the biases and penalties change in place; a LogitGroup out for each group.
// Grid:   a warp for each group of each draw. With many draws, a warp takes several groups in turn.
// Limit:  latency for few draws, and memory bandwidth for many.
#pragma once

#include "arch/sync.cuh"
#include "sample/params.cuh"

struct SurveyLogits {
  SampleBuffers buffers;
  i64 row_blocks;  // the blocks that share a draw's row

  void run() const {
    pdl_launch_dependents();
    const int blocks = row_blocks, draw = blockIdx.x / blocks;
    if (draw >= buffers.step->samples.count) return pdl_wait();
#pragma unroll 1
    for (int first = blockIdx.x % blocks * WARPS; first < int(buffers.group_count); first += blocks * WARPS)
      survey(draw, first);
  }

 private:
  static constexpr int WARPS = THREADS / LANES;

  // Surveys a group with each warp.
  __forceinline__ void survey(int draw, int first_group) const {
    const SampleParams params = buffers.params(draw);
    const LogitRow row = buffers.row(params);
    const int index = first_group + warp_index();
    pdl_wait();

    LogitGroup group;
    if (params.logprobs.count) {
      row.unmasked().for_each_in(index,
                                 [&](float logit, u32) { group.raw_max = fmaxf(group.raw_max, logit); });
      group.raw_max = reduce_lanes(group.raw_max, Max{});
      row.unmasked().for_each_in(index,
                                 [&](float logit, u32) { group.raw_sum += __expf(logit - group.raw_max); });
      group.raw_sum = reduce_lanes(group.raw_sum, Plus{});
    }
    if (params.adjustments.count || params.last_token != NO_ROW) {
      const u32 first = first_group * row.group_size;
      adjust(draw, params, row.logits, first, least(first + WARPS * row.group_size, row.vocabulary));
    }

    float poison = 0;  // becomes NaN if a logit is not finite
    row.for_each_in(index, [&](float logit, u32 token) {
      poison += 0 * logit;
      if (logit > group.best.score) group.best = {logit, token};
    });
    if (poison != 0) buffers.step->results->non_finite_logits = 1;
    group.best = group.best.over_warp();
    if (lane_index() == 0) buffers.groups[draw * buffers.group_count + index] = group;
  }

  // Applies the biases, and the repeat, frequency and presence penalties, to the tokens from `first` to `end`.
  __forceinline__ void adjust(int draw, const SampleParams& params, float* row, u32 first, u32 end) const {
    const u32 last = buffers.last_token(params);
    const auto is_own = [&](u32 token) { return token >= first && token < end; };
    const auto apply = [&](u32 token, u32 count, float bias) {
      float logit = row[token];
      if (!is_finite(logit)) return;
      logit += bias;
      count += token == last;
      if (count > 0) {
        logit = logit > 0 ? logit / params.repeat_penalty : __fmul_rn(logit, params.repeat_penalty);
        logit -= __fmul_rn(count, params.frequency_penalty) + params.presence_penalty;
      }
      row[token] = fminf(fmaxf(logit, BANNED), FLOAT_MAX);
    };
    const bool leads_last = threadIdx.x == 0 && is_own(last);
    if (leads_last) buffers.params(draw).last_original = row[last];
    __syncthreads();
    bool has_last = false;
    for (int i = threadIdx.x; i < params.adjustments.count; i += THREADS) {
      LogitAdjustment& adjustment = buffers.adjustments(params)[i];
      if (!is_own(adjustment.token)) continue;
      has_last |= adjustment.token == last;
      adjustment.original = row[adjustment.token];
      apply(adjustment.token, adjustment.count, adjustment.bias);
    }
    if (!__syncthreads_or(has_last) && leads_last) apply(last, 0, 0);
    __syncthreads();
  }
};
