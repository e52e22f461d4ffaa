// Where queries, keys and values are kept. Each head is padded with zeros to HEAD, a multiple of 16.
//
//     queries    [token] [head] [HEAD] of f16
//     KV cache   [page] [KV head] [keys, values] [8 positions], and then
//       as F16   [HEAD / 8 cores] [position] [8 elements]
//       as Q8_0  [HEAD / 32] of CodeBlock
//
// No lane has room for the sums of a head of 512, so it is kept and counted as two slices of 256. Each is
// attended to apart, with scores that take in both.
//
// A page of one head is one copy, and lands ready for the tensor cores. The cache never holds NaN or
// infinity, so a weight of zero is enough to hide what an earlier sequence left in a page.
#pragma once

#include "arch/cores.cuh"
#include "attention/codes.cuh"
#include "platform/store.cuh"
#include "step.cuh"

enum Part { KEY, VALUE, QUERY };

enum class Cached { F16, Q8_0 };

// What a layer's kernels are specialised on.
template <int SIZE, Cached KEYS = Cached::F16, Cached VALUES = Cached::F16>
struct CacheOf {
  static constexpr int HEAD_SIZE = SIZE, SLICES = divide_up(SIZE, 256),
                       HEAD = round_up(SIZE / SLICES, MMA_DEPTH);

  static constexpr bool has_codes(Part part) {
    return part != QUERY && (part == KEY ? KEYS : VALUES) == Cached::Q8_0;
  }
  static_assert(SIZE % CODE_GROUP == 0 || !(has_codes(KEY) || has_codes(VALUE)));

  // The size of one slice of the keys or the values, at a multiple of 8 positions.
  static constexpr int halves(Part part, int positions) {
    return positions * (has_codes(part) ? HEAD / 2 + HEAD / CODE_GROUP : HEAD);
  }

  static constexpr int bytes(Part part, int positions) { return halves(part, positions) * sizeof(half); }
};

// What so many positions are attended to with, one after another: each slice of the keys, and then one of the
// values.
template <class Cache, int POSITIONS>
struct Parts {
  static constexpr int COUNT = Cache::SLICES + 1;
  static constexpr int KEY_BYTES = Cache::bytes(KEY, POSITIONS), VALUE_BYTES = Cache::bytes(VALUE, POSITIONS);
  static constexpr int BYTES = Cache::SLICES * KEY_BYTES + VALUE_BYTES,
                       LARGEST = greatest(KEY_BYTES, VALUE_BYTES);

  const u8* sources[COUNT];

  static constexpr int offset(int index) { return index * KEY_BYTES; }
  static constexpr int bytes(int index) { return index < Cache::SLICES ? KEY_BYTES : VALUE_BYTES; }
};

struct Heads {
  const Step* step;
  const Place* places;
  half* queries;
  half* cache;
  int heads, kv_heads;

  int count(Part part) const { return part == QUERY ? heads : kv_heads; }

  u32& fault() const { return step->results->attention_range; }

  Place place(int token) const {
    const int2 both = __ldg(reinterpret_cast<const int2*>(places) + token);
    return {both.x, both.y};
  }

  template <int HEAD>
  half* query(int token, int head) const {
    return queries + (i64(token) * heads + head) * HEAD;
  }

  template <class Cache>
  half* page(Part part, int page, int kv_head) const {
    constexpr int KEYS = Cache::halves(KEY, PAGE_TOKENS), VALUES = Cache::halves(VALUE, PAGE_TOKENS);
    const i64 index = i64(page) * kv_heads + kv_head;
    if constexpr (KEYS == VALUES) return cache + (index * 2 + part) * KEYS;
    return cache + index * (KEYS + VALUES) + part * KEYS;
  }

  // The block that has an element of a row of the cache.
  template <class Cache>
  CodeBlock* block(Part part, int kv_head, u32 row, int element) const {
    half* eight =
        page<Cache>(part, row / PAGE_TOKENS, kv_head) + row % PAGE_TOKENS / CORE * Cache::halves(part, CORE);
    return reinterpret_cast<CodeBlock*>(eight) + element / CODE_GROUP;
  }

  // One f16 element of one head of one token.
  struct Cell {
    half* address;
    bool exists;

    // Stores pairs of f16 from this element on. False if one is not finite: that must fail the step.
    template <int N>
    [[nodiscard]] bool store(Words<N> pairs) const {
      // An exponent of all ones carries into the sign.
      u32 signs = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) signs |= (pairs.at[i] & 0x7c007c00) + 0x04000400;
      const bool finite = !(signs & 0x80008000);
      store_if(exists & finite, reinterpret_cast<Words<N>*>(address), pairs);
      return finite | !exists;
    }
  };

  // The same, for any token.
  template <int HEAD>
  struct Column {
    half* first;
    u32 stride;  // from token to token for a query, and from page to page otherwise
    bool is_query;

    Cell cell(bool exists, int token, Place place) const {
      const u32 row = place.cache_row, in_page = row % PAGE_TOKENS / CORE * CORE * HEAD + row % CORE * CORE;
      half* address = first + u64(is_query ? token : row / PAGE_TOKENS) * stride + (is_query ? 0 : in_page);
      return {address, bool(exists & (place.cache_row != NO_ROW))};
    }
  };

  template <class Cache, int HEAD = Cache::HEAD>
  Column<HEAD> column(Part part, int head, u32 element) const {
    if (part == QUERY) return {query<HEAD>(0, head) + element, u32(heads * HEAD), true};
    constexpr int PAGE = Cache::halves(KEY, PAGE_TOKENS) + Cache::halves(VALUE, PAGE_TOKENS);
    const u32 in_page = element / CORE * CORE * CORE + element % CORE;
    return {page<Cache>(part, 0, head) + in_page, u32(kv_heads * PAGE), false};
  }
};
