// FlashAttention prefill on wgmma, with GQA packing and FlashAttention-3's warp-specialized ping-pong.
//
// Maths:  softmax(scale * Q K') V, by an online softmax over tiles of keys. It is causal unless it LOOKS_AHEAD.
// Layout: attention/cache.cuh in; the next GEMM's f16 activations, or rows of f32, out.
// Grid:   a block for each task of 128 rows and each KV head, the longest task first. By warp specialization,
//         a producer warpgroup loads K and V tiles by TMA into an mbarrier pipeline, and with PDL prefetches
//         what earlier steps cached. One or two consumer warpgroups have 64 rows each and ping-pong on the
//         tensor cores, so a warpgroup's softmax overlaps its own P V and the other's MMAs.
//         The queries of a sliced head fill over half of shared memory, so its tiles are half a page.
// Limit:  the tensor cores; for heads of 64, the exponentials; for sliced heads, the bandwidth of shared memory.
#pragma once

#include "arch/wgmma.cuh"
#include "attention/prefill_kv_loader.cuh"
#include "attention/task.cuh"
#include "common/ring.cuh"

template <class Cache, ScoreMod MOD, bool LOOKS_AHEAD>
struct WgmmaPrefillAttention {
  AttentionParams params;

  void run() const {
    pdl_launch_dependents();
    if (params.is_spare_block()) return;
    Ring<> ring(shared_memory() + RING_START, STAGES, TILE_BYTES);
    const int warp = warp_index();
    const AttentionTask task = params.task(blockIdx.x / params.qkv.kv_heads);
    const int kv_head = blockIdx.x % params.qkv.kv_heads;
    if (warp == 0) ring.initialize(consumers(task));
    __syncthreads();
    if (warp < CONSUMER_WARPS) {
      setmaxnreg_inc();
      pdl_wait();
      if (warp * LANES < consumers(task)) attend(ring, task, kv_head, warp);
    } else {
      setmaxnreg_dec();
      KvLoader(params, task, kv_head, shared_memory() + QUERY_BYTES).run(ring, warp == CONSUMER_WARPS);
    }
  }

 private:
  static constexpr int HEAD = Cache::HEAD, SLICES = Cache::SLICES;
  static constexpr int CONSUMER_WARPS = PREFILL_ROWS / 16;
  static constexpr int KEYS = (HEAD <= 128 ? 2 : 1) * PAGE_TOKENS / SLICES;  // the size of a tile
  static constexpr int ROW_BYTES = HEAD * sizeof(half), ROW_GROUP_BYTES = CORE_MATRIX * ROW_BYTES;
  static constexpr int QUERY_BYTES = CONSUMER_WARPS * 16 * SLICES * ROW_BYTES, TILE_BYTES = KEYS * ROW_BYTES;

  // The ids of named barriers. The first two names stand for two ids each, one for each consumer warpgroup.
  static constexpr int QUERIES_LOADED = 1, PING_PONG = 3, PRODUCER_SYNC = 5;

  using KvLoader = PrefillKvLoader<Cache, KEYS, PRODUCER_SYNC>;
  static constexpr int RING_START = QUERY_BYTES + KvLoader::RAW_BYTES;
  static constexpr int STAGES = least(8, Ring<>::stages_in(SHARED_BYTES - RING_START, TILE_BYTES));
  static_assert(THREADS == 3 * WARPGROUP && STAGES >= 4);

  // The consumer threads. A warpgroup without rows takes no turns, so the other has the tensor cores to itself.
  static int consumers(const AttentionTask& task) {
    return task.rows > PREFILL_ROWS / 2 ? 2 * WARPGROUP : WARPGROUP;
  }

  // The stages that hold a tile's keys, one for each slice.
  struct KeyStages {
    Ring<>::ConsumerStage slices[SLICES];

    static KeyStages wait_full(Ring<>& ring) {
      KeyStages stages;
#pragma unroll
      for (auto& slice : stages.slices) slice = ring.wait_full();
      return stages;
    }

    void release() const {
#pragma unroll
      for (const auto& slice : slices) slice.release();
    }
  };

  __forceinline__ void attend(Ring<>& ring, const AttentionTask& task, int kv_head, int warp) const {
    const int warpgroup = warp / 4;
    const int first_row = 16 * warp;
    load_queries(task, kv_head, first_row);
    sync_threads(QUERIES_LOADED + warpgroup, WARPGROUP);
    const SmemDescriptor queries(shared_memory() + warpgroup * QUERY_BYTES / 2, CORE_MATRIX_BYTES,
                                 SLICES * ROW_GROUP_BYTES);
    const auto row = [&](int row_half) {
      return params.row(task, kv_head, first_row + row_half * CORE_MATRIX + fragment_row());
    };
    const int positions[2] = {row(0).position, row(1).position};
    const auto keys_ahead = [&](int position) { return task.keys_ahead<LOOKS_AHEAD>(position); };
    // Every row of the warp sees the keys in this range, so a tile within it needs no mask.
    const int unmasked_begin = params.row(task, kv_head, first_row + 15).position + 1 - int(params.window);
    const int first_position = params.row(task, kv_head, first_row).position;
    const int unmasked_end = first_position + keys_ahead(first_position) + 1;

    OnlineSoftmax<HEAD> softmax;
    float scores[KEYS / 2];
    Fragment probs[KEYS / MMA_K];
    const auto exponentiate = [&](int first_key) {
      pin(scores);
      params.score_mod.apply<MOD>(scores, positions);
      if (first_key < unmasked_begin || first_key + KEYS > unmasked_end)
        softmax.mask(scores, first_key, positions, {keys_ahead(positions[0]), keys_ahead(positions[1])},
                     params.window);
      const float2 rescales = softmax.exponentiate(scores, params.scale);
      pin(scores);
      return rescales;
    };
    const auto finish = [&](float2 rescales) {
      softmax.finish(scores, rescales, probs);
      pin(probs);
      pin(softmax.acc);
    };
    // Waits for this warpgroup's turn, issues its wgmmas, and passes the turn on.
    const auto ping_pong = [&](auto issue) {
      sync_threads(PING_PONG + warpgroup, consumers(task));
      wgmma_fence();
      issue();
      wgmma_commit();
      arrive_threads(PING_PONG + 1 - warpgroup, consumers(task));
    };

    // Warpgroup 0 gets the first turn.
    if (warpgroup == 1) arrive_threads(PING_PONG, 2 * WARPGROUP);
    KeyStages keys = KeyStages::wait_full(ring);
    ping_pong([&] { mma_qk(scores, queries, keys); });
    wgmma_wait<0>();
    keys.release();
    finish(exponentiate(task.first_page * PAGE_TOKENS));
    Ring<>::ConsumerStage values = ring.wait_full();
    // Each turn issues a tile's Q K' and then the previous tile's P V, which runs beside the exponentials.
    for (int first_key = task.first_page * PAGE_TOKENS + KEYS; first_key < task.end_page * PAGE_TOKENS;
         first_key += KEYS) {
      keys = KeyStages::wait_full(ring);
      ping_pong([&] {
        mma_qk(scores, queries, keys);
        wgmma_commit();
        mma_pv(softmax.acc, probs, values.bytes());
      });
      wgmma_wait<1>();
      keys.release();
      const float2 rescales = exponentiate(first_key);
      // The wait for a stage is a loop, so the assembler cannot move the wait for P V above the exponentials.
      const Ring<>::ConsumerStage next_values = ring.wait_full();
      wgmma_wait<0>();
      pin(softmax.acc);
      values.release();
      values = next_values;
      finish(rescales);
    }
    ping_pong([&] { mma_pv(softmax.acc, probs, values.bytes()); });
    wgmma_wait<0>();
    pin(softmax.acc);

    params.store_rows<Cache::HEAD_SIZE / SLICES>(task, kv_head, first_row, softmax);
    // Warpgroup 1 has passed on one last turn, whose barrier must complete.
    if (warpgroup == 0) sync_threads(PING_PONG, consumers(task));
  }

  // Copies a warp's 16 queries to shared memory as core matrices, where wgmma reads them as operand A.
  __forceinline__ void load_queries(const AttentionTask& task, int kv_head, int first_row) const {
    const int matrix_row = lane_index() % CORE_MATRIX;
#pragma unroll
    for (int row_half = 0; row_half < 2; ++row_half) {
      const auto row = params.row(task, kv_head, first_row + row_half * CORE_MATRIX + matrix_row);
      const auto* from =
          reinterpret_cast<const Words<4>*>(params.qkv.query<HEAD>(row.token, row.head / SLICES * SLICES));
      auto* to = reinterpret_cast<Words<4>*>(shared_memory() +
                                             (first_row + row_half * CORE_MATRIX) * SLICES * ROW_BYTES);
#pragma unroll
      for (int first = 0; first < SLICES * HEAD / CORE_MATRIX; first += LANES / CORE_MATRIX) {
        const int core_matrix = first + lane_index() / CORE_MATRIX;
        if (core_matrix < SLICES * HEAD / CORE_MATRIX)
          to[core_matrix * CORE_MATRIX + matrix_row] = from[core_matrix];
      }
    }
    fence_proxy_async();
  }

  // S = Q K', for one tile of keys.
  static __forceinline__ void mma_qk(float* scores, SmemDescriptor queries, const KeyStages& stages) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const SmemDescriptor keys(stages.slices[slice].bytes(), CORE_MATRIX_BYTES, ROW_GROUP_BYTES);
#pragma unroll
      for (int k_step = 0; k_step < HEAD / MMA_K; ++k_step) {
        const int offset = 2 * CORE_MATRIX_BYTES * k_step;
        wgmma<KEYS>(scores, queries + (slice * ROW_GROUP_BYTES + offset), keys + offset, slice + k_step > 0);
      }
    }
  }

  // O += P V, for one tile of values.
  static __forceinline__ void mma_pv(float* acc, const Fragment* probs, const u8* tile) {
    const SmemDescriptor values(tile, ROW_GROUP_BYTES, CORE_MATRIX_BYTES);
#pragma unroll
    for (int k_step = 0; k_step < KEYS / MMA_K; ++k_step) {
      wgmma<HEAD, Major::MN_MAJOR>(acc, probs[k_step], values + 2 * ROW_GROUP_BYTES * k_step, true);
    }
  }
};
