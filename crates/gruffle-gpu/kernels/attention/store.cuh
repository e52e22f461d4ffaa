// Stores the queries and appends to the KV cache, where the QKV projection cannot do so in its epilogue.
//
// Maths:  each head gets its bias, its RMS norm (QK-norm) and RoPE, in that order, if it has them. With Q8_0
//         keys, the keys and the queries then go through a Hadamard transform.
// Layout: rows of f32 in, attention/cache.cuh out.
// Grid:   a warp for each head of each token: the queries, and then any keys and values.
// Limit:  memory bandwidth for many tokens, and latency for few.
#pragma once

#include "arch/sync.cuh"
#include "attention/cache.cuh"
#include "common/reduce.cuh"
#include "common/rope.cuh"

// The projected queries, keys or values, and what is applied to each of their heads.
struct HeadSource {
  const float* x;
  const float* biases;        // null without a bias
  const float* norm_weights;  // null without a norm
  Rope rope;                  // has no pairs without RoPE
  float epsilon;
  int neox;  // NeoX-style RoPE: a pair's elements are `rope.pairs` apart, not side by side
};

template <class Cache>
struct StoreHeads {
  QkvStorage qkv;
  HeadSource queries, keys, values;
  int all_heads, tokens;

  void run() const {
    pdl_launch_dependents();
    const u32 index = blockIdx.x * (THREADS / LANES) + warp_index();
    const int token = index / all_heads, head = index % all_heads;
    const int kv_head = head - count(QUERY);
    if (token >= tokens) return pdl_wait();
    if (kv_head < 0) {
      store<QUERY>(queries, token, head);
    } else if (kv_head < count(KEY)) {
      store<KEY>(keys, token, kv_head);
    } else {
      store<VALUE>(values, token, kv_head - count(KEY));
    }
  }

 private:
  static constexpr int HEAD_SIZE = Cache::HEAD_SIZE, SLICES = Cache::SLICES, HEAD = Cache::HEAD;
  static constexpr int PER_LANE = 2 * ceil_div(SLICES * HEAD, 2 * LANES);

  int count(Qkv part) const { return qkv.count(part) / SLICES; }

  // The element of the head that this lane holds at index `i`. Pairs go round-robin to the lanes.
  static int element(int i) { return (i / 2 * LANES + lane_index()) * 2 + i % 2; }

  template <Qkv PART>
  __forceinline__ void store(const HeadSource& source, int token, int head) const {
    const TokenLocation location = qkv.location(token);
    const int start = head * HEAD_SIZE;
    const int pairs = source.rope.pairs;
    // RoPE and the norm's weights fold into two coefficients, which PDL lets the warp compute before x
    // exists. A result is (own * coefficients[0] + partner * coefficients[1]) * inv_rms.
    int columns[PER_LANE][2];
    float coefficients[PER_LANE][2], biases[PER_LANE][2];
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const int own = min(element(i), HEAD_SIZE - 1);
      const bool is_rotated = own < 2 * pairs;
      const bool is_second = source.neox ? own >= pairs : own % 2;
      const int partner = is_rotated ? own + (is_second ? -1 : 1) * (source.neox ? pairs : 1) : own;
      const Angle angle =
          is_rotated
              ? source.rope.rotation(source.neox ? min(own, partner) : own / 2).at(location.rope_position)
              : Angle{1, 0};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int column = columns[i][j] = start + (j ? partner : own);
        biases[i][j] = source.biases ? source.biases[column] : 0;
        coefficients[i][j] = (j ? is_second ? angle.sin : -angle.sin : angle.cos) *
                             (source.norm_weights ? source.norm_weights[column] : 1);
      }
    }
    pdl_wait();

    const float* x = source.x + i64(token) * count(PART) * HEAD_SIZE;
    float results[PER_LANE];
    float sum_of_squares = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const float own = x[columns[i][0]] + biases[i][0], partner = x[columns[i][1]] + biases[i][1];
      const bool exists = element(i) < HEAD_SIZE;
      results[i] = exists ? own * coefficients[i][0] + partner * coefficients[i][1] : 0;
      sum_of_squares += exists ? own * own : 0;
    }
    const float inv_rms =
        source.norm_weights ? rsqrtf(reduce_lanes(sum_of_squares, Plus{}) / HEAD_SIZE + source.epsilon) : 1;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) results[i] *= inv_rms;
    write<PART>(results, token, head, location);
  }

  template <Qkv PART>
  __forceinline__ void write(float (&x)[PER_LANE], int token, int head, TokenLocation location) const {
    constexpr bool HADAMARD = PART != VALUE && Cache::is_q8(KEY);
    if constexpr (HADAMARD || Cache::is_q8(PART)) {
      if (location.cache_row == NO_ROW || !check_range(x)) return;
    }
    if constexpr (HADAMARD) hadamard<Cache::HADAMARD_SIZE>(x);
#pragma unroll
    for (int i = 0; i < PER_LANE; i += 2) {
      const int slice = i * SLICES / PER_LANE;
      const int stored_head = head * SLICES + slice;
      const int in_slice = element(i) - slice * HEAD;
      if constexpr (Cache::is_q8(PART)) {
        Q8Block* block =
            in_slice < HEAD ? qkv.block<Cache>(PART, stored_head, location.cache_row, in_slice) : nullptr;
        Q8Block::store(block, location.cache_row % CORE_MATRIX, {x[i], x[i + 1]});
      } else {
        const QkvStorage::Cell cell =
            qkv.column<Cache>(PART, stored_head, in_slice).cell(in_slice < HEAD, token, location);
        if (!cell.store(Words<1>{half2::round(x[i], x[i + 1]).bits})) qkv.fault() = 1;
      }
    }
  }

  // Returns whether the whole head would round to finite f16, and fails the step if not.
  __forceinline__ bool check_range(const float (&x)[PER_LANE]) const {
    bool fits = true;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) fits &= fabsf(x[i]) < 65520;
    if (!fits) qkv.fault() = 1;
    return !warp_any(!fits);
  }
};
