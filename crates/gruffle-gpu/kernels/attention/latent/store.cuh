// Stores the queries of latent attention, and appends to its cache.
//
// Maths:  a latent gets its RMS norm, and a part for RoPE is rotated in adjacent pairs, if they have those.
// Layout: rows of f32 in, attention/latent/cache.cuh out.
// Grid:   a warp for each query of each token, and one more for its key.
// Limit:  memory bandwidth for many tokens, and latency for few.
#pragma once

#include "attention/latent/cache.cuh"
#include "attention/store.cuh"

struct LatentSource {
  HeadSource latent, rope;
};

template <class Cache>
struct StoreLatents {
  QkvStorage qkv;
  LatentSource queries, keys;
  int query_heads;  // zero for a drafting head's keys alone, whose overflow is no fault
  int tokens;

  void run() const {
    pdl_launch_dependents();
    const u32 index = blockIdx.x * (THREADS / LANES) + warp_index();
    const int token = index / (query_heads + 1), head = index % (query_heads + 1);
    if (token >= tokens) return pdl_wait();
    const TokenLocation location = qkv.location(token);
    if (head < query_heads) {
      half* query = qkv.query<Cache::KEY>(token, head);
      store(queries, i64(token) * qkv.heads + head, location, [&](int element) { return query + element; });
    } else {
      store(keys, token, location,
            [&](int element) { return qkv.cache + Cache::offset(location.cache_row, element); });
    }
  }

 private:
  static constexpr int LATENT_PAIRS = ceil_div(Cache::LATENT, 2 * LANES);  // in each lane
  static_assert(Cache::KEY - Cache::LATENT <= 2 * LANES);

  // Pairs go round-robin to the lanes.
  static int element(int pair) { return 2 * (pair * LANES + lane_index()); }

  // A pair of a row of SIZE numbers, or zeros past its end.
  template <int SIZE>
  static float2 load(const float* rows, i64 row, int element) {
    return element < SIZE ? *reinterpret_cast<const float2*>(rows + row * SIZE + element) : float2{};
  }

  __forceinline__ void store(const LatentSource& source, i64 row, TokenLocation location,
                             auto address) const {
    const float* norm_weights = source.latent.norm_weights;
    const Angle angle = source.rope.rope.rotation(lane_index()).at(location.rope_position);
    float2 weights[LATENT_PAIRS], latent[LATENT_PAIRS];
#pragma unroll
    for (int i = 0; i < LATENT_PAIRS; ++i)
      weights[i] = norm_weights ? load<Cache::LATENT_SIZE>(norm_weights, 0, element(i)) : float2{1, 1};
    pdl_wait();

    const float2 rotated = angle.rotate(load<Cache::ROPE_SIZE>(source.rope.x, row, element(0)));
    float sum_of_squares = 0;
#pragma unroll
    for (int i = 0; i < LATENT_PAIRS; ++i) {
      latent[i] = load<Cache::LATENT_SIZE>(source.latent.x, row, element(i));
      sum_of_squares += latent[i].x * latent[i].x + latent[i].y * latent[i].y;
    }
    const float mean_square = reduce_lanes(sum_of_squares, Plus{}) / Cache::LATENT_SIZE;
    const float inv_rms = norm_weights ? rsqrtf(mean_square + source.latent.epsilon) : 1;

    const auto write = [&](int element, int end, float x, float y) {
      const QkvStorage::Cell cell = {address(element), element < end && location.cache_row != NO_ROW};
      if (!cell.store(Words<1>{half2::round(x, y).bits}) && query_heads > 0) qkv.fault() = 1;
    };
#pragma unroll
    for (int i = 0; i < LATENT_PAIRS; ++i)
      write(element(i), Cache::LATENT, latent[i].x * inv_rms * weights[i].x,
            latent[i].y * inv_rms * weights[i].y);
    write(Cache::LATENT + element(0), Cache::KEY, rotated.x, rotated.y);
  }
};
