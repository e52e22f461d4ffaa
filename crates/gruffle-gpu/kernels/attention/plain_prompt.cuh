// Causal attention for long spans, on the tiers without wgmma and for heads of several slices.
//
// Maths:  softmax(scale * q . k) . v over the positions up to each query's own, a tile of keys at a time.
// Layout: attention/cache.cuh in; the next projection's operand, or rows of f32, out.
// Split:  a block for each task of 128 rows and each KV head, the longest first. Each crew has 16 rows. They
//         share the tiles of keys and values, and copy the next while they work on one.
// Limit:  with tensor cores, reading shared memory; without, arithmetic.
#pragma once

#include "arch/sync.cuh"
#include "attention/attending.cuh"

template <class Cache>
struct PlainPromptAttention {
  Attention attention;

  void run() const {
    const Task task = attention.task(blockIdx.x / attention.heads.kv_heads);
    const int kv_head = blockIdx.x % attention.heads.kv_heads, first_row = 16 * crew_index();
    const int first = task.first_page * (PAGE_TOKENS / KEYS),
              end = attention.row(task, kv_head, task.rows).position / KEYS + 1;
    const auto stage = [](int tile) { return shared_memory() + tile % 2 * Tile::BYTES; };
    Copy<Tile::LARGEST, THREADS> copies[Tile::COUNT];
    const auto start_copies = [&](int tile) {
      const Tile parts = attention.locate<Cache, KEYS>(task, kv_head, min(tile, end - 1) * KEYS);
#pragma unroll
      for (int i = 0; i < Tile::COUNT; ++i)
        copies[i] = {stage(tile) + Tile::offset(i), parts.sources[i], tile < end ? Tile::bytes(i) : 0};
    };
    const auto finish_copies = [&] {
#pragma unroll
      for (const auto& copy : copies) copy.finish();
    };
    start_next_kernel();
    wait_for_earlier_kernels();
    start_copies(first), finish_copies();
    Attending<Cache> rows(attention, task, kv_head, first_row);
    for (int tile = first; tile < end; ++tile) {
      wait_for_copies<0>();
      __syncthreads();
      start_copies(tile + 1);
      rows.template take<KEYS>(stage(tile), tile * KEYS);
      finish_copies();
    }
    attention.store_rows<Cache::HEAD_SIZE / Cache::SLICES>(task, kv_head, first_row, rows.softmax);
  }

 private:
  // In a tile. Without tensor cores, more would only be more code.
  static constexpr int KEYS = TIER == DP4A ? 16 : Cache::HEAD <= 128 ? 64 : TIER >= MMA ? 32 : 16;
  using Tile = Parts<Cache, KEYS>;
  static_assert(2 * Tile::BYTES <= SHARED_BYTES && THREADS / CREW * 16 == 128);
};
