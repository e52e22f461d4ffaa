// Split-KV attention (FlashDecoding) with GQA packing, for decode and other short spans.
//
// Maths:  causal softmax(scale * Q K') V. Each range of keys gets its own online softmax, and the partial
//         results are merged by their row maxima and sums (a log-sum-exp merge).
// Layout: attention/cache.cuh in; the next GEMM's f16 activations, or rows of f32, out.
// Grid:   one or two persistent blocks on each SM loop over tasks of up to ROWS rows, for each KV head. A long
//         sequence is split into several tasks. Crews take tiles of 16 or 32 keys round-robin, each through its
//         own pipeline. With PDL they prefetch what earlier steps cached while the queries are still being made.
//         Crews merge through shared memory. Splits merge through global memory, in the last warp to finish,
//         so no second kernel is needed.
// Limit:  memory bandwidth for long sequences, and latency for short ones.
#pragma once

#include "arch/sync.cuh"
#include "attention/flash.cuh"
#include "attention/partial.cuh"

template <class Cache, ScoreMod MOD, template <int, class> class KvLoaderOf>
struct DecodeAttention {
  AttentionParams params;
  StoredPartial* partials;  // ROWS * ROW_VECS for each split and KV head
  u32* arrivals;            // a zeroed counter for each warp of each split and KV head

  // The keys in a tile. Q8_0 arrives twice as fast as f16, so it needs longer tiles to amortise fixed costs.
  static constexpr int KEYS =
      HAS_TMA && Cache::HEAD <= 128 && Cache::is_q8(KEY) && Cache::is_q8(VALUE) ? 32 : 16;
  using Stage = KvTile<Cache, KEYS>;

  void run() const {
    pdl_launch_dependents();
    const int crew = crew_index();
    const int kv_heads = params.qkv.kv_heads;
    KvLoader loader(crew_memory(crew), shared().loaders[crew]);
    const int items = params.tasks->count * kv_heads;
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const AttentionTask task = params.task(item / kv_heads);
      attend(loader, task, item % kv_heads, crew);
      __syncthreads();
      merge(task, item % kv_heads, crew / CREWS_IN_WARP);
      loader.restart();
      __syncthreads();
    }
    pdl_wait();
  }

 private:
  static constexpr int HEAD = Cache::HEAD, SLICE_SIZE = Cache::HEAD_SIZE / Cache::SLICES;
  static constexpr int ROW_VECS = HEAD / 4;  // the float4 vectors in a row of the output
  // With half the rows, the queries of a sliced head still fit into registers.
  static constexpr int ROWS = DECODE_ROWS / Cache::SLICES;
  static constexpr int CREWS = THREADS / CREW, WARPS = THREADS / LANES;
  // Without cp.async a copy is synchronous, so more than one stage would gain nothing.
  static constexpr int STAGES = least(HAS_CP_ASYNC ? 8 : 1, (SHARED_BYTES - 1024) / (CREWS * Stage::BYTES));
  static_assert(STAGES >= 1);
  using KvLoader = KvLoaderOf<STAGES, Stage>;

  struct Shared {
    // After a task, a crew's stages are reused for its accumulators: [ROWS][HEAD] of f32.
    u8 stages[CREWS][greatest(STAGES * Stage::BYTES, ROWS * HEAD * sizeof(float))];
    float2 max_and_sum[CREWS][ROWS];
    typename KvLoader::State loaders[CREWS];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  static Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
  static u8* crew_memory(int crew) { return shared().stages[crew]; }

  // Runs FlashAttention over this crew's tiles, and leaves its partial result in shared memory.
  __forceinline__ void attend(KvLoader& loader, const AttentionTask& task, int kv_head, int crew) const {
    constexpr int KEY_STRIDE = CREWS * KEYS;
    const int first = task.first_page * PAGE_TOKENS + crew * KEYS;
    // Both crews of a wave64 loop as often as its first crew, so that the warp stays converged.
    const int end = min(task.end_page * PAGE_TOKENS, params.row(task, kv_head, ROWS).position + 1) +
                    crew % CREWS_IN_WARP * KEYS;
    const auto fetch = [&](int key) {
      if (key >= end) return loader.skip();
      const Stage tile = params.locate<Cache, KEYS>(task, kv_head, key);
      // Only a tile that holds keys of this step must wait for the kernel that stores them.
      if (key + KEYS > task.position) pdl_wait();
      loader.fetch(tile);
    };
    for (int stage = 0; stage < STAGES; ++stage) fetch(first + stage * KEY_STRIDE);
    pdl_wait();

    FlashAttention<Cache, MOD, ROWS> flash(params, task, kv_head, 0);
    for (int key = first; key < end; key += KEY_STRIDE) {
      loader.wait_full([&](const u8* stage) { flash.template attend<KEYS>(stage, key); });
      fetch(key + STAGES * KEY_STRIDE);
    }

    const OnlineSoftmax<HEAD>& softmax = flash.softmax;
#pragma unroll
    for (int row_half = 0; row_half < ROWS / CORE_MATRIX; ++row_half) {
      const int row = row_half * CORE_MATRIX + fragment_row();
      const float row_sum = softmax.row_sum(row_half);
      if (row >= task.rows) continue;
      if (quad_lane() == 0) shared().max_and_sum[crew][row] = {softmax.row_max[row_half], row_sum};
      float2* acc = reinterpret_cast<float2*>(crew_memory(crew)) + row * HEAD / 2 + quad_lane();
#pragma unroll
      for (int i = 2 * row_half; i < HEAD / 2; i += 4) acc[i / 4 * 4] = {softmax.acc[i], softmax.acc[i + 1]};
    }
  }

  // The split-KV reduction: merges the block's crews, and then the splits if this warp is the last to arrive.
  __forceinline__ void merge(const AttentionTask& task, int kv_head, int warp) const {
    const int vecs = task.rows * ROW_VECS;
    const int first_index = task.first_partial * params.qkv.kv_heads + kv_head;
    StoredPartial* first_split = partials + i64(first_index) * ROWS * ROW_VECS;
    for (int vec = threadIdx.x; vec < vecs; vec += THREADS) {
      const auto crew_partial = [&](int crew) {
        const float2 row = shared().max_and_sum[crew][vec / ROW_VECS];
        return SplitKvPartial{reinterpret_cast<const float4*>(crew_memory(crew))[vec], row.x, row.y};
      };
      SplitKvPartial merged = crew_partial(0);
#pragma unroll
      for (int crew = 1; crew < CREWS; ++crew) merged.merge(crew_partial(crew));
      if (task.splits == 1) {
        store(task, kv_head, vec, merged);
      } else {
        first_split[task.split * split_stride() + vec] = StoredPartial::round(merged);
      }
    }
    if (task.splits == 1 || !is_last_warp(arrivals + first_index * WARPS + warp, task.splits)) return;
    // Each batch of loads is a round trip to L2, so few splits fill theirs with several vectors.
    constexpr int LOADS = HEAD > 128 && HAS_TENSOR_CORES ? 32 : 16, FEW = 8;
    if (task.splits <= FEW && vecs > THREADS) {
      merge_splits<LOADS / FEW, FEW>(task, kv_head, first_split);
    } else {
      merge_splits<1, LOADS>(task, kv_head, first_split);
    }
  }

  i64 split_stride() const { return params.qkv.kv_heads * ROWS * ROW_VECS; }

  // A thread loads VECS vectors of SPLITS splits at once.
  template <int VECS, int SPLITS>
  __forceinline__ void merge_splits(const AttentionTask& task, int kv_head,
                                    const StoredPartial* first_split) const {
    const int vecs = task.rows * ROW_VECS;
#pragma unroll 1
    for (int first = threadIdx.x; first < vecs; first += VECS * THREADS) {
      SplitKvPartial merged[VECS];
#pragma unroll
      for (SplitKvPartial& partial : merged) partial = {{}, OnlineSoftmax<HEAD>::NO_SCORE, 0};
#pragma unroll 1
      for (int batch = 0; batch < task.splits; batch += SPLITS) {
        StoredPartial loaded[SPLITS * VECS];
#pragma unroll
        for (int i = 0; i < SPLITS * VECS; ++i) {
          const int split = min(batch + i / VECS, task.splits - 1),
                    vec = min(first + i % VECS * THREADS, vecs - 1);
          loaded[i] = first_split[split * split_stride() + vec];
        }
#pragma unroll
        for (int i = 0; i < SPLITS * VECS; ++i) {
          if (i % 4 == 0 && batch + i / VECS >= task.splits) break;
          if (batch + i / VECS >= task.splits) loaded[i].row_max = minus_infinity();
          merged[i % VECS].merge(loaded[i].widen());
        }
      }
#pragma unroll
      for (int i = 0; i < VECS; ++i) {
        if (first + i * THREADS < vecs) store(task, kv_head, first + i * THREADS, merged[i]);
      }
    }
  }

  __forceinline__ void store(const AttentionTask& task, int kv_head, int vec,
                             const SplitKvPartial& result) const {
    const AttentionParams::Row row = params.row(task, kv_head, vec / ROW_VECS);
    const float inv_sum = params.normaliser(row, result.row_max, result.row_sum);
    const float2 first[] = {{result.acc.x * inv_sum, result.acc.y * inv_sum}};
    const float2 second[] = {{result.acc.z * inv_sum, result.acc.w * inv_sum}};
    params.store<SLICE_SIZE>(row, vec % ROW_VECS * 4, first);
    params.store<SLICE_SIZE>(row, vec % ROW_VECS * 4 + 2, second);
  }
};
