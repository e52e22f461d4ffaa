// Causal attention for generation and other short spans.
//
// Maths:  as attention/prompt.cuh, but parts of the keys are weighed apart and merged afterwards.
// Layout: attention/cache.cuh in; the next projection's operand, or rows of f32, out.
// Split:  blocks take turns at tasks of up to 16 rows, for each KV head. A long sequence is several tasks.
//         Each warp takes a quarter of every page through a ring of its own, and fetches what earlier steps
//         cached before the kernel that makes the queries has ended. Warps merge through shared memory, and
//         tasks through global memory, in the last warp to finish.
// Limit:  memory bandwidth for long sequences, and latency for short ones.
#pragma once

#include "attention/softmax.cuh"
#include "attention/task.cuh"
#include "ring.cuh"

// Four elements of a row's result, over some of the keys.
struct Partial {
  float4 sums;
  float top, total;

  void merge(const Partial& other) {
    const float new_top = fmaxf(top, other.top);
    const float a = fast_exp2(top - new_top), b = fast_exp2(other.top - new_top);
    const float4 x = sums, y = other.sums;
    sums = {a * x.x + b * y.x, a * x.y + b * y.y, a * x.z + b * y.z, a * x.w + b * y.w};
    total = a * total + b * other.total;
    top = new_top;
  }
};

template <int HEAD_SIZE>
struct SplitAttention {
  Attention attention;
  Partial* partials;  // ROWS * QUADS for each task that is one of several, and each KV head
  u32* arrivals;      // a zero for each warp of those

  void run() const {
    start_next_kernel();
    const int warp = warp_index(), kv_heads = attention.heads.kv_heads;
    Ring<> filling(warp_memory(warp), shared().barriers[warp], SLOTS, 2 * PART_BYTES), draining = filling;
    filling.initialize(1);
    sync_warp();
    const int items = attention.tasks->count * kv_heads;
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const Task task = attention.task(item / kv_heads);
      attend(filling, draining, task, item % kv_heads, warp);
      __syncthreads();
      merge(task, item % kv_heads, warp);
      fence_shared_for_async();
      __syncthreads();
    }
    wait_for_earlier_kernels();
  }

 private:
  static constexpr int HEAD = round_up(HEAD_SIZE, MMA_DEPTH), QUADS = HEAD / 4;
  static constexpr int ROWS = 16, KEYS = 16, WARPS = PAGE_TOKENS / KEYS;
  static constexpr int EIGHT_ROWS = CORE * HEAD * sizeof(half), PART_BYTES = 2 * EIGHT_ROWS;
  static constexpr int SLOTS = least(8, (SHARED_BYTES - 1024) / (WARPS * 2 * PART_BYTES));
  static_assert(THREADS == WARPS * LANES && SLOTS >= 1);

  struct Shared {
    u8 slots[WARPS][SLOTS * 2 * PART_BYTES];  // after a task, each warp's sums: [ROWS][HEAD] of f32
    Ring<>::Barriers barriers[WARPS][SLOTS];
    float2 tops_and_totals[WARPS][ROWS];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  static Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
  static u8* warp_memory(int warp) { return shared().slots[warp]; }

  __forceinline__ void attend(Ring<>& filling, Ring<>& draining, const Task& task, int kv_head,
                              int warp) const {
    const auto first_key = [&](int page) { return page * PAGE_TOKENS + warp * KEYS; };
    const int last_position = attention.row(task, kv_head, ROWS).position;
    const int end_page = task.end_page - (first_key(task.end_page - 1) > last_position);
    const auto fetch = [&](int page) {
      if (page >= end_page) return;
      const half* keys =
          attention.heads.page<HEAD>(KEY, attention.page(task, page), kv_head) + warp * KEYS * HEAD;
      if (first_key(page) + KEYS > task.position) wait_for_earlier_kernels();
      filling.fill(2 * PART_BYTES, [&](u8* slot, Barrier& full) {
        stream_async(slot, keys, PART_BYTES, full);
        stream_async(slot + PART_BYTES, keys + PAGE_TOKENS * HEAD, PART_BYTES, full);
      });
    };
    const Attention::Row rows[2] = {attention.row(task, kv_head, core_row()),
                                    attention.row(task, kv_head, core_row() + CORE)};
    for (int slot = 0; slot < SLOTS; ++slot) fetch(task.first_page + slot);
    wait_for_earlier_kernels();

    Fragment queries[HEAD / MMA_DEPTH];
#pragma unroll
    for (int i = 0; i < HEAD / 4; ++i) {
      const half* query = attention.heads.query<HEAD>(rows[i % 2].token, rows[i % 2].head);
      queries[i / 4].cores[i % 4] = reinterpret_cast<const half2*>(query + i / 2 * CORE)[quad_lane()];
    }

    Softmax<HEAD> softmax;
    for (int page = task.first_page; page < end_page; ++page) {
      const Ring<>::Draining slot = draining.drain();
      float scores[KEYS / 2] = {};
#pragma unroll
      for (int step = 0; step < HEAD / MMA_DEPTH; ++step) {
        const Fragment keys = load_cores<false>(slot.bytes() + 2 * CORE_BYTES * step, EIGHT_ROWS);
        mma(scores, queries[step], keys.cores[0], keys.cores[2]);
        mma(scores + 4, queries[step], keys.cores[1], keys.cores[3]);
      }
      softmax.mask(scores, first_key(page), rows[0].position, rows[1].position);
      Fragment weights[1];
      softmax.weigh(scores, attention.scale, weights);
#pragma unroll
      for (int step = 0; step < HEAD / MMA_DEPTH; ++step) {
        const Fragment values =
            load_cores<true>(slot.bytes() + PART_BYTES + 2 * CORE_BYTES * step, EIGHT_ROWS);
        mma(softmax.sums + 8 * step, weights[0], values.cores[0], values.cores[1]);
        mma(softmax.sums + 8 * step + 4, weights[0], values.cores[2], values.cores[3]);
      }
      slot.release();
      fetch(page + SLOTS);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half * CORE + core_row();
      const float total = softmax.total(half);
      if (row >= task.rows) continue;
      if (quad_lane() == 0) shared().tops_and_totals[warp][row] = {softmax.tops[half], total};
      float2* sums = reinterpret_cast<float2*>(warp_memory(warp)) + row * HEAD / 2 + quad_lane();
#pragma unroll
      for (int i = 2 * half; i < HEAD / 2; i += 4) sums[i / 4 * 4] = {softmax.sums[i], softmax.sums[i + 1]};
    }
  }

  __forceinline__ void merge(const Task& task, int kv_head, int warp) const {
    const int quads = task.rows * QUADS;
    const auto place = [&](int split) {
      return (task.first_partial + split) * attention.heads.kv_heads + kv_head;
    };
    const auto of_split = [&](int split, int quad) {
      return partials + i64(place(split)) * ROWS * QUADS + quad;
    };
    for (int quad = threadIdx.x; quad < quads; quad += THREADS) {
      const auto of_warp = [&](int w) {
        const float2 row = shared().tops_and_totals[w][quad / QUADS];
        return Partial{reinterpret_cast<const float4*>(warp_memory(w))[quad], row.x, row.y};
      };
      Partial merged = of_warp(0);
#pragma unroll
      for (int w = 1; w < WARPS; ++w) merged.merge(of_warp(w));
      if (task.splits == 1) {
        store(task, kv_head, quad, merged);
      } else {
        *of_split(task.split, quad) = merged;
      }
    }
    if (task.splits == 1 || !is_last_warp(arrivals + place(0) * WARPS + warp, task.splits)) return;

    constexpr int TOGETHER = 16;
    for (int quad = threadIdx.x; quad < quads; quad += THREADS) {
      Partial merged = {{}, Softmax<HEAD>::NO_SCORE, 0};
      for (int batch = 0; batch < task.splits; batch += TOGETHER) {
        Partial parts[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) parts[i] = *of_split(min(batch + i, task.splits - 1), quad);
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) {
          if (batch + i >= task.splits) parts[i].top = minus_infinity();
          merged.merge(parts[i]);
        }
      }
      store(task, kv_head, quad, merged);
    }
  }

  __forceinline__ void store(const Task& task, int kv_head, int quad, const Partial& result) const {
    const Attention::Row row = attention.row(task, kv_head, quad / QUADS);
    const float factor = fast_reciprocal(result.total);
    const float2 first[] = {{result.sums.x * factor, result.sums.y * factor}};
    const float2 second[] = {{result.sums.z * factor, result.sums.w * factor}};
    attention.store<HEAD_SIZE>(row, quad % QUADS * 4, first);
    attention.store<HEAD_SIZE>(row, quad % QUADS * 4 + 2, second);
  }
};
