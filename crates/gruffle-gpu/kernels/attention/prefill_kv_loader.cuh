// The producer warpgroup of attention/wgmma_prefill.cuh, which fills that kernel's pipeline with f16 tiles of
// K and V in alternation.
//
// TMA copies an f16 tile straight into its stage. It copies a Q8_0 tile into a raw buffer, one tile ahead,
// from which the warpgroup dequantizes it: wgmma takes operand B only from shared memory.
#pragma once

#include "arch/wgmma.cuh"
#include "attention/task.cuh"
#include "common/ring.cuh"

// A tile has KEYS positions. BARRIER is the id of a named barrier for the warpgroup's own use.
template <class Cache, int KEYS, int BARRIER>
class PrefillKvLoader {
  static constexpr int PAGES = ceil_div(KEYS, PAGE_TOKENS),
                       BLOCKS = KEYS / CORE_MATRIX * Cache::HEAD / Q8_GROUP;
  static constexpr bool DEQUANTIZES = Cache::is_q8(KEY) || Cache::is_q8(VALUE);

  struct RawTiles {
    Q8Block tiles[2][greatest(BLOCKS, 1)];  // a key tile and a value tile, indexed by Qkv
    MBarrier full[2];
  };

 public:
  static constexpr int RAW_BYTES = DEQUANTIZES ? round_up(sizeof(RawTiles), CORE_MATRIX_BYTES) : 0;

  PrefillKvLoader(const AttentionParams& params, const AttentionTask& task, int kv_head, u8* raw)
      : params_(params), task_(task), kv_head_(kv_head), raw_(*reinterpret_cast<RawTiles*>(raw)) {}

  __forceinline__ void run(Ring<>& ring, bool is_first_warp) const {
    if constexpr (Cache::SLICES > 1) {
      static_assert(!DEQUANTIZES);
      if (is_first_warp) copy_slices(ring);
    } else if constexpr (DEQUANTIZES) {
      dequantize_tiles(ring, is_first_warp);
    } else if (is_first_warp) {
      copy_tiles(ring);
    }
  }

 private:
  struct Pages {
    int at[PAGES];
  };

  // Only a tile that holds keys of this step must wait for the kernel that stores them.
  void wait_for_tile(int first_key) const {
    if (first_key + KEYS > task_.position) pdl_wait();
  }

  // Looks up a tile's pages, and waits until they may be read. One past the end is masked but must be
  // finite, so the last page stands in.
  Pages pages_from(int first) const {
    Pages pages;
#pragma unroll
    for (int i = 0; i < PAGES; ++i) pages.at[i] = params_.page(task_, min(first + i, task_.end_page - 1));
    wait_for_tile(first * PAGE_TOKENS);
    return pages;
  }

  // Starts the TMA loads of one tile's keys or values. One lane calls it.
  __forceinline__ void copy(Qkv part, const Pages& pages, void* to, MBarrier& full) const {
    const int bytes = Cache::bytes(part, PAGE_TOKENS);
    full.arrive_expect_tx(PAGES * bytes);
#pragma unroll
    for (int i = 0; i < PAGES; ++i) {
      const half* page = params_.qkv.page<Cache>(part, pages.at[i], kv_head_);
      tma_load(static_cast<u8*>(to) + i * bytes, page, bytes, full);
    }
  }

  __forceinline__ void copy_tiles(Ring<>& ring) const {
    for (int first = task_.first_page; first < task_.end_page; first += PAGES) {
      const Pages pages = pages_from(first);
      for (int part = KEY; part <= VALUE; ++part) {
        const Ring<>::ProducerStage stage = ring.acquire();
        elect_one([&] { copy(Qkv(part), pages, stage.bytes, *stage.full); });
      }
    }
  }

  // Each slice of a tile's keys takes a stage, and so does the block's slice of its values.
  __forceinline__ void copy_slices(Ring<>& ring) const {
    constexpr int BYTES = Cache::bytes(KEY, KEYS);
    for (int key = task_.first_page * PAGE_TOKENS; key < task_.end_page * PAGE_TOKENS; key += KEYS) {
      const auto tile = params_.locate<Cache, KEYS>(task_, kv_head_, key);
      wait_for_tile(key);
#pragma unroll
      for (const u8* source : tile.sources)
        ring.fill(BYTES, [&](u8* stage, MBarrier& full) { tma_load(stage, source, BYTES, full); });
    }
  }

  __forceinline__ void dequantize_tiles(Ring<>& ring, bool is_first_warp) const {
    const auto by_one_thread = [&](auto work) {
      if (is_first_warp) elect_one(work);
    };
    const auto prefetch = [&](int part, const Pages& pages) {
      if (Cache::is_q8(Qkv(part))) copy(Qkv(part), pages, raw_.tiles[part], raw_.full[part]);
    };
    Pages pages = pages_from(task_.first_page);
    by_one_thread([&] {
      raw_.full[KEY].initialize(1);
      raw_.full[VALUE].initialize(1);
      fence_proxy_async();
      prefetch(KEY, pages);
      prefetch(VALUE, pages);
    });
    sync_threads(BARRIER, WARPGROUP);
    for (int next = task_.first_page + PAGES, phase = 0; next - PAGES < task_.end_page;
         next += PAGES, phase ^= 1) {
      const Pages next_pages = pages_from(next);
#pragma unroll
      for (int part = KEY; part <= VALUE; ++part) {
        const Ring<>::ProducerStage stage = ring.acquire();
        if (Cache::is_q8(Qkv(part))) {
          raw_.full[part].wait(phase);
          dequantize_tile(raw_.tiles[part], stage.bytes);
        }
        // An f16 tile needs this barrier too, or a slow warp could miss a whole phase of the stage.
        sync_threads(BARRIER, WARPGROUP);
        by_one_thread([&] {
          if (Cache::is_q8(Qkv(part))) {
            stage.full->arrive();
          } else {
            copy(Qkv(part), pages, stage.bytes, *stage.full);
          }
          if (next < task_.end_page) prefetch(part, next_pages);
        });
      }
      pages = next_pages;
    }
  }

  // Each thread dequantizes one row of a core matrix of cells into that row of two core matrices of f16.
  static __forceinline__ void dequantize_tile(const Q8Block* blocks, u8* tile) {
    constexpr int BLOCK_STRIDE = WARPGROUP / (2 * CORE_MATRIX);
    const int row = threadIdx.x % CORE_MATRIX;
    const int core_matrix = threadIdx.x / CORE_MATRIX % 2;
    const int first = threadIdx.x % WARPGROUP / (2 * CORE_MATRIX);
    const Q8Block* from = blocks + first;
    auto* to = reinterpret_cast<Words<4>*>(tile) + (4 * first + core_matrix) * CORE_MATRIX + row;
    // The loads are software-pipelined by hand, since the compiler would not move them above the stores.
    Words<4> next_cells = from->core_matrices[core_matrix][row];
    half next_scale = from->scales[row];
#pragma unroll
    for (int block = 0; block < BLOCKS; block += BLOCK_STRIDE) {
      const Words<4> cells = next_cells;
      const half2 scale = broadcast({next_scale.bits}, 0);
      if (const int next = block + BLOCK_STRIDE; next < BLOCKS) {
        next_cells = from[next].core_matrices[core_matrix][row];
        next_scale = from[next].scales[row];
      }
#pragma unroll
      for (int byte = 0; byte < 2; ++byte) {
        Words<4> f16_row;
#pragma unroll
        for (int i = 0; i < 4; ++i) f16_row.at[i] = dequantize_q8(cells.at[i], byte, scale).bits;
        to[(4 * block + 2 * byte) * CORE_MATRIX] = f16_row;
      }
    }
    fence_proxy_async();
  }

  const AttentionParams& params_;
  const AttentionTask& task_;
  int kv_head_;
  RawTiles& raw_;
};
