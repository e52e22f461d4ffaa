// Stores queries, keys and values for attention, where their projection could not.
//
// Maths:  each head gets its bias, its norm and its rotation, in that order, if it has them. If the keys
//         are kept as codes, they and the queries are then mixed.
// Layout: rows of f32 in, attention/cache.cuh out.
// Split:  a warp for each head of each token: the queries, and then any keys and values.
// Limit:  memory bandwidth for many tokens, and latency for few.
#pragma once

#include "arch/sync.cuh"
#include "attention/cache.cuh"
#include "reduce.cuh"
#include "rotation.cuh"

struct HeadSource {
  const float* x;
  const float* biases;  // or null
  const float* gains;   // null without a norm
  Rope rope;            // which may have no pairs
  float epsilon;
  int halves;  // whether a pair's elements are `rope.pairs` apart, and not side by side
};

template <class Cache>
struct StoreHeads {
  Heads heads;
  HeadSource queries, keys, values;
  int all_heads, tokens;

  void run() const {
    start_next_kernel();
    const u32 index = blockIdx.x * (THREADS / LANES) + warp_index();
    const int token = index / all_heads, head = index % all_heads, kv_head = head - count(QUERY);
    if (token >= tokens) return wait_for_earlier_kernels();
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
  static constexpr int EACH = 2 * divide_up(SLICES * HEAD, 2 * LANES);

  int count(Part part) const { return heads.count(part) / SLICES; }

  static int element(int i) { return (i / 2 * LANES + lane_index()) * 2 + i % 2; }

  template <Part PART>
  __forceinline__ void store(const HeadSource& source, int token, int head) const {
    const Place place = heads.place(token);
    const int start = head * HEAD_SIZE, pairs = source.rope.pairs;
    // An element comes to own * weights[0] + other * weights[1], times the norm's factor.
    int columns[EACH][2];
    float weights[EACH][2], biases[EACH][2];
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const int own = min(element(i), HEAD_SIZE - 1);
      const bool turns = own < 2 * pairs, is_second = source.halves ? own >= pairs : own % 2;
      const int other = turns ? own + (is_second ? -1 : 1) * (source.halves ? pairs : 1) : own;
      const Angle angle =
          turns ? source.rope.rotation(source.halves ? min(own, other) : own / 2).at(place.position)
                : Angle{1, 0};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int column = columns[i][j] = start + (j ? other : own);
        biases[i][j] = source.biases ? source.biases[column] : 0;
        weights[i][j] =
            (j ? is_second ? angle.sin : -angle.sin : angle.cos) * (source.gains ? source.gains[column] : 1);
      }
    }
    wait_for_earlier_kernels();

    const float* x = source.x + i64(token) * count(PART) * HEAD_SIZE;
    float results[EACH], squares = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const float own = x[columns[i][0]] + biases[i][0], other = x[columns[i][1]] + biases[i][1];
      const bool exists = element(i) < HEAD_SIZE;
      results[i] = exists ? own * weights[i][0] + other * weights[i][1] : 0;
      squares += exists ? own * own : 0;
    }
    const float factor =
        source.gains ? rsqrtf(reduce_lanes(squares, Plus{}) / HEAD_SIZE + source.epsilon) : 1;
#pragma unroll
    for (int i = 0; i < EACH; ++i) results[i] *= factor;
    write<PART>(results, token, head, place);
  }

  template <Part PART>
  __forceinline__ void write(float (&x)[EACH], int token, int head, Place place) const {
    constexpr bool MIXES = PART != VALUE && Cache::has_codes(KEY);
    if constexpr (MIXES || Cache::has_codes(PART)) {
      if (place.cache_row == NO_ROW || !check_range(x)) return;
    }
    if constexpr (MIXES) mix<HEAD_SIZE & -HEAD_SIZE>(x);
#pragma unroll
    for (int i = 0; i < EACH; i += 2) {
      const int slice = i * SLICES / EACH, own = head * SLICES + slice, in_slice = element(i) - slice * HEAD;
      if constexpr (Cache::has_codes(PART)) {
        CodeBlock* block =
            in_slice < HEAD ? heads.block<Cache>(PART, own, place.cache_row, in_slice) : nullptr;
        CodeBlock::store(block, place.cache_row % CORE, {x[i], x[i + 1]});
      } else {
        const Heads::Cell cell = heads.column<Cache>(PART, own, in_slice).cell(in_slice < HEAD, token, place);
        if (!cell.store(Words<1>{half2::round(x[i], x[i + 1]).bits})) heads.fault() = 1;
      }
    }
  }

  // Fails the step unless the whole head would round to finite f16.
  __forceinline__ bool check_range(const float (&x)[EACH]) const {
    bool fits = true;
#pragma unroll
    for (int i = 0; i < EACH; ++i) fits &= fabsf(x[i]) < 65520;
    if (!fits) heads.fault() = 1;
    return !in_any_lane(!fits);
  }
};
