// Causal attention for long spans, on wgmma.
//
// Maths:  softmax(scale * q . k) . v over the positions up to each query's own, a tile of keys at a time.
// Layout: attention/cache.cuh in; the next projection's operand, or rows of f32, out.
// Split:  a block for each task of 128 rows and each KV head, the longest first. One warpgroup brings
//         tiles of keys and of values. Two have 64 rows each and take turns on the tensor cores, so that
//         one's exponentials hide behind the other's products.
// Limit:  the tensor cores; for heads of 64, the exponentials.
#pragma once

#include "arch/wgmma.cuh"
#include "attention/task.cuh"
#include "attention/tile_feed.cuh"
#include "ring.cuh"

template <class Cache>
struct PromptAttention {
  Attention attention;

  void run() const {
    start_next_kernel();
    Ring<> ring(shared_memory() + RING_START, SLOTS, TILE_BYTES);
    const int warp = warp_index();
    if (warp == 0) ring.initialize(WARPS * LANES);
    __syncthreads();
    const Task task = attention.task(blockIdx.x / attention.heads.kv_heads);
    const int kv_head = blockIdx.x % attention.heads.kv_heads;
    wait_for_earlier_kernels();
    if (warp < WARPS) {
      take_registers();
      attend(ring, task, kv_head, warp);
    } else {
      give_registers();
      Feed(attention, task, kv_head, shared_memory() + QUERY_BYTES).run(ring, warp == WARPS);
    }
  }

 private:
  static constexpr int HEAD = Cache::HEAD;
  static constexpr int WARPS = 8;
  static constexpr int PAGES = HEAD <= 128 ? 2 : 1, KEYS = PAGES * PAGE_TOKENS;  // in a tile
  static constexpr int ROW_BYTES = HEAD * sizeof(half), EIGHT_ROWS = CORE * ROW_BYTES;
  static constexpr int QUERY_BYTES = WARPS * 16 * ROW_BYTES, TILE_BYTES = KEYS * ROW_BYTES;

  // Hardware barriers: of the first two, one for each warpgroup that multiplies.
  static constexpr int QUERIES_LOADED = 1, TURN = 3, FEEDING = 5;

  using Feed = TileFeed<Cache, PAGES, FEEDING>;
  static constexpr int RING_START = QUERY_BYTES + Feed::STAGING_BYTES;
  static constexpr int SLOTS = least(8, Ring<>::slots_in(SHARED_BYTES - RING_START, TILE_BYTES));
  static_assert(THREADS == 3 * WARPGROUP && SLOTS >= 4 && Cache::SLICES == 1);

  __forceinline__ void attend(Ring<>& ring, const Task& task, int kv_head, int warp) const {
    const int side = warp / 4, first_row = 16 * warp;
    load_queries(task, kv_head, first_row);
    sync_threads(QUERIES_LOADED + side, WARPGROUP);
    const SharedMatrix queries(shared_memory() + side * QUERY_BYTES / 2, CORE_BYTES, EIGHT_ROWS);
    const auto row = [&](int half) {
      return attention.row(task, kv_head, first_row + half * CORE + core_row());
    };
    const int positions[2] = {row(0).position, row(1).position};
    // All of the warp's rows see the keys between these.
    const int clear_from = attention.row(task, kv_head, first_row + 15).position + 1 - int(attention.window),
              clear_to = attention.row(task, kv_head, first_row).position + 1;

    Softmax<HEAD> softmax;
    float scores[KEYS / 2];
    Fragment weights[KEYS / MMA_DEPTH];
    const auto weigh = [&](int first_key) {
      if (first_key < clear_from || first_key + KEYS > clear_to)
        softmax.mask(scores, first_key, positions, attention.window);
      softmax.weigh(scores, attention.scale, weights);
      pin(weights), pin(softmax.sums);
    };
    const auto in_turn = [&](auto multiply) {
      sync_threads(TURN + side, 2 * WARPGROUP);
      wgmma_begin();
      multiply();
      wgmma_commit();
      arrive_threads(TURN + 1 - side, 2 * WARPGROUP);
      wgmma_wait<0>();
      pin(scores), pin(softmax.sums);
    };

    if (side == 1) arrive_threads(TURN, 2 * WARPGROUP);
    Ring<>::Draining keys = ring.drain(), values;
    in_turn([&] { score(scores, queries, keys.bytes()); });
    keys.release();
    int first_key = task.first_page * PAGE_TOKENS;
    for (; first_key + KEYS < task.end_page * PAGE_TOKENS; first_key += KEYS) {
      weigh(first_key);
      values = ring.drain(), keys = ring.drain();
      in_turn(
          [&] { add_values(softmax.sums, weights, values.bytes()), score(scores, queries, keys.bytes()); });
      values.release(), keys.release();
    }
    weigh(first_key);
    values = ring.drain();
    in_turn([&] { add_values(softmax.sums, weights, values.bytes()); });

    attention.store_rows<Cache::HEAD_SIZE>(task, kv_head, first_row, softmax);
    if (side == 0) sync_threads(TURN, 2 * WARPGROUP);
  }

  __forceinline__ void load_queries(const Task& task, int kv_head, int first_row) const {
    const int in_core = lane_index() % CORE;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto row = attention.row(task, kv_head, first_row + half * CORE + in_core);
      const auto* from = reinterpret_cast<const Words<4>*>(attention.heads.query<HEAD>(row.token, row.head));
      auto* to = reinterpret_cast<Words<4>*>(shared_memory() + (first_row + half * CORE) * ROW_BYTES);
#pragma unroll
      for (int first = 0; first < HEAD / CORE; first += LANES / CORE) {
        const int core = first + lane_index() / CORE;
        if (core < HEAD / CORE) to[core * CORE + in_core] = from[core];
      }
    }
    fence_shared_for_async();
  }

  static __forceinline__ void score(float* scores, SharedMatrix queries, const u8* tile) {
    const SharedMatrix keys(tile, CORE_BYTES, EIGHT_ROWS);
#pragma unroll
    for (int step = 0; step < HEAD / MMA_DEPTH; ++step) {
      wgmma<KEYS>(scores, queries + 2 * CORE_BYTES * step, keys + 2 * CORE_BYTES * step, step > 0);
    }
  }

  static __forceinline__ void add_values(float* sums, const Fragment* weights, const u8* tile) {
    const SharedMatrix values(tile, EIGHT_ROWS, CORE_BYTES);
#pragma unroll
    for (int step = 0; step < KEYS / MMA_DEPTH; ++step) {
      wgmma<HEAD, CoreRows::ACROSS>(sums, weights[step], values + 2 * EIGHT_ROWS * step, true);
    }
  }
};
