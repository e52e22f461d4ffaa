// How a warpgroup fills the ring of attention/wgmma_prompt.cuh with f16 tiles of keys and of values in turn.
//
// The copy engine brings f16 straight there. It brings codes to a staging area, a tile ahead, from which the
// warpgroup decodes them: wgmma takes its right operand only from shared memory.
#pragma once

#include "arch/wgmma.cuh"
#include "attention/task.cuh"
#include "ring.cuh"

// BARRIER is a hardware barrier for the warpgroup's own use.
template <class Cache, int PAGES, int BARRIER>
class TileFeed {
  static constexpr int KEYS = PAGES * PAGE_TOKENS, BLOCKS = KEYS / CORE * Cache::HEAD / CODE_GROUP;
  static constexpr bool DECODES = Cache::has_codes(KEY) || Cache::has_codes(VALUE);

  struct Staging {
    CodeBlock tiles[2][greatest(BLOCKS, 1)];  // by Part
    Barrier landed[2];
  };

 public:
  static constexpr int STAGING_BYTES = DECODES ? round_up(sizeof(Staging), CORE_BYTES) : 0;

  TileFeed(const Attention& attention, const Task& task, int kv_head, u8* staging)
      : attention_(attention),
        task_(task),
        kv_head_(kv_head),
        staging_(*reinterpret_cast<Staging*>(staging)) {}

  __forceinline__ void run(Ring<>& ring, bool is_first_warp) const {
    if constexpr (DECODES) {
      decode_tiles(ring, is_first_warp);
    } else if (is_first_warp) {
      copy_tiles(ring);
    }
  }

 private:
  struct Pages {
    int at[PAGES];
  };

  // A page past the end is masked, but must hold numbers: the last one stands in.
  Pages pages_from(int first) const {
    Pages pages;
#pragma unroll
    for (int i = 0; i < PAGES; ++i) pages.at[i] = attention_.page(task_, min(first + i, task_.end_page - 1));
    return pages;
  }

  // By one lane.
  __forceinline__ void copy(Part part, const Pages& pages, void* to, Barrier& landed) const {
    const int bytes = Cache::bytes(part, PAGE_TOKENS);
    landed.arrive_expecting(PAGES * bytes);
#pragma unroll
    for (int i = 0; i < PAGES; ++i) {
      const half* page = attention_.heads.page<Cache>(part, pages.at[i], kv_head_);
      copy_async(static_cast<u8*>(to) + i * bytes, page, bytes, landed);
    }
  }

  __forceinline__ void copy_tiles(Ring<>& ring) const {
    for (int first = task_.first_page; first < task_.end_page; first += PAGES) {
      const Pages pages = pages_from(first);
      for (int part = KEY; part <= VALUE; ++part) {
        const Ring<>::Filling slot = ring.claim();
        by_one_lane([&] { copy(Part(part), pages, slot.bytes, *slot.full); });
      }
    }
  }

  __forceinline__ void decode_tiles(Ring<>& ring, bool is_first_warp) const {
    const auto by_one_thread = [&](auto work) {
      if (is_first_warp) by_one_lane(work);
    };
    const auto stage = [&](int part, const Pages& pages) {
      if (Cache::has_codes(Part(part))) copy(Part(part), pages, staging_.tiles[part], staging_.landed[part]);
    };
    Pages pages = pages_from(task_.first_page);
    by_one_thread([&] {
      staging_.landed[KEY].initialize(1), staging_.landed[VALUE].initialize(1);
      fence_shared_for_async();
      stage(KEY, pages), stage(VALUE, pages);
    });
    sync_threads(BARRIER, WARPGROUP);
    for (int next = task_.first_page + PAGES, lap = 0; next - PAGES < task_.end_page;
         next += PAGES, lap ^= 1) {
      const Pages next_pages = pages_from(next);
#pragma unroll
      for (int part = KEY; part <= VALUE; ++part) {
        const Ring<>::Filling slot = ring.claim();
        if (Cache::has_codes(Part(part))) {
          staging_.landed[part].wait(lap);
          decode_tile(staging_.tiles[part], slot.bytes);
        }
        // After f16 too, or a slow warp could miss a whole lap of the slot.
        sync_threads(BARRIER, WARPGROUP);
        by_one_thread([&] {
          Cache::has_codes(Part(part)) ? slot.full->arrive()
                                       : copy(Part(part), pages, slot.bytes, *slot.full);
          if (next < task_.end_page) stage(part, next_pages);
        });
      }
      pages = next_pages;
    }
  }

  // A thread takes a row of a core of cells, which gives it that row of two cores of f16.
  static __forceinline__ void decode_tile(const CodeBlock* blocks, u8* tile) {
    constexpr int TOGETHER = WARPGROUP / (2 * CORE);
    const int row = threadIdx.x % CORE, core = threadIdx.x / CORE % 2,
              first = threadIdx.x % WARPGROUP / (2 * CORE);
    const CodeBlock* from = blocks + first;
    auto* to = reinterpret_cast<Words<4>*>(tile) + (4 * first + core) * CORE + row;
    // Each is loaded before the stores of the last, which the compiler would not move it across.
    Words<4> next_cells = from->cores[core][row];
    half next_scale = from->scales[row];
#pragma unroll
    for (int block = 0; block < BLOCKS; block += TOGETHER) {
      const Words<4> cells = next_cells;
      const half2 scale = twice({next_scale.bits}, 0);
      if (const int next = block + TOGETHER; next < BLOCKS)
        next_cells = from[next].cores[core][row], next_scale = from[next].scales[row];
#pragma unroll
      for (int byte = 0; byte < 2; ++byte) {
        Words<4> halves;
#pragma unroll
        for (int i = 0; i < 4; ++i) halves.at[i] = decode(cells.at[i], byte, scale).bits;
        to[(4 * block + 2 * byte) * CORE] = halves;
      }
    }
    fence_shared_for_async();
  }

  const Attention& attention_;
  const Task& task_;
  int kv_head_;
  Staging& staging_;
};
