// Causal attention for generation and other short spans.
//
// Maths:  as attention/plain_prompt.cuh, but parts of the keys are weighed apart and merged afterwards.
// Layout: attention/cache.cuh in; the next projection's operand, or rows of f32, out.
// Split:  blocks take turns at tasks of up to 16 rows, for each KV head. A long sequence is several tasks.
//         Crews take 16 or 32 keys at a time in turn, each through slots of its own, and fetch what earlier
//         steps cached before the kernel that makes the queries has ended. Crews merge through shared memory,
//         and tasks through global memory, in the last warp to finish.
// Limit:  memory bandwidth for long sequences, and latency for short ones.
#pragma once

#include "arch/sync.cuh"
#include "attention/attending.cuh"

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

template <class Cache, template <int, class> class FeedOf>
struct SplitAttention {
  Attention attention;
  Partial* partials;  // ROWS * QUADS for each task that is one of several, and each KV head
  u32* arrivals;      // a zero for each warp of those

  void run() const {
    start_next_kernel();
    const int crew = crew_index(), kv_heads = attention.heads.kv_heads;
    Feed feed(crew_memory(crew), shared().feeds[crew]);
    const int items = attention.tasks->count * kv_heads;
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const Task task = attention.task(item / kv_heads);
      attend(feed, task, item % kv_heads, crew);
      __syncthreads();
      merge(task, item % kv_heads, crew / CREWS_IN_WARP);
      feed.restart();
      __syncthreads();
    }
    wait_for_earlier_kernels();
  }

 private:
  static constexpr int HEAD = Cache::HEAD, QUADS = HEAD / 4, SLICE_SIZE = Cache::HEAD_SIZE / Cache::SLICES;
  static constexpr int ROWS = 16, CREWS = THREADS / CREW, WARPS = THREADS / LANES;
  // Codes arrive twice as fast, so more of them share the fixed costs of a turn.
  static constexpr int KEYS =
      TIER == WGMMA && HEAD <= 128 && Cache::has_codes(KEY) && Cache::has_codes(VALUE) ? 32 : 16;
  using Slot = Parts<Cache, KEYS>;
  // A copy through registers has ended before the next starts.
  static constexpr int SLOTS = least(TIER >= MMA ? 8 : 1, (SHARED_BYTES - 1024) / (CREWS * Slot::BYTES));
  static_assert(SLOTS >= 1);
  using Feed = FeedOf<SLOTS, Slot>;

  struct Shared {
    // After a task, each crew's sums: [ROWS][HEAD] of f32.
    u8 slots[CREWS][greatest(SLOTS * Slot::BYTES, ROWS * HEAD * sizeof(float))];
    float2 tops_and_totals[CREWS][ROWS];
    typename Feed::State feeds[CREWS];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  static Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
  static u8* crew_memory(int crew) { return shared().slots[crew]; }

  __forceinline__ void attend(Feed& feed, const Task& task, int kv_head, int crew) const {
    constexpr int TURN = CREWS * KEYS;
    const int first = task.first_page * PAGE_TOKENS + crew * KEYS;
    // The crews of a warp take as many turns as the first of them.
    const int end = min(task.end_page * PAGE_TOKENS, attention.row(task, kv_head, ROWS).position + 1) +
                    crew % CREWS_IN_WARP * KEYS;
    const auto fetch = [&](int key) {
      if (key >= end) return feed.skip();
      const Slot parts = attention.locate<Cache, KEYS>(task, kv_head, key);
      if (key + KEYS > task.position) wait_for_earlier_kernels();
      feed.fetch(parts);
    };
    for (int slot = 0; slot < SLOTS; ++slot) fetch(first + slot * TURN);
    wait_for_earlier_kernels();

    Attending<Cache> rows(attention, task, kv_head, 0);
    for (int key = first; key < end; key += TURN) {
      feed.drain([&](const u8* slot) { rows.template take<KEYS>(slot, key); });
      fetch(key + SLOTS * TURN);
    }

    const Softmax<HEAD>& softmax = rows.softmax;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = side * CORE + core_row();
      const float total = softmax.total(side);
      if (row >= task.rows) continue;
      if (quad_lane() == 0) shared().tops_and_totals[crew][row] = {softmax.tops[side], total};
      float2* sums = reinterpret_cast<float2*>(crew_memory(crew)) + row * HEAD / 2 + quad_lane();
#pragma unroll
      for (int i = 2 * side; i < HEAD / 2; i += 4) sums[i / 4 * 4] = {softmax.sums[i], softmax.sums[i + 1]};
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
      const auto of_crew = [&](int crew) {
        const float2 row = shared().tops_and_totals[crew][quad / QUADS];
        return Partial{reinterpret_cast<const float4*>(crew_memory(crew))[quad], row.x, row.y};
      };
      Partial merged = of_crew(0);
#pragma unroll
      for (int crew = 1; crew < CREWS; ++crew) merged.merge(of_crew(crew));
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
    const float factor = attention.normaliser(row, result.top, result.total);
    const float2 first[] = {{result.sums.x * factor, result.sums.y * factor}};
    const float2 second[] = {{result.sums.z * factor, result.sums.w * factor}};
    attention.store<SLICE_SIZE>(row, quad % QUADS * 4, first);
    attention.store<SLICE_SIZE>(row, quad % QUADS * 4 + 2, second);
  }
};
