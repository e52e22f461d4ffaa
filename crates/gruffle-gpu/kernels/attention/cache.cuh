// The layout of the queries and the paged KV cache. Each head is padded with zeros to HEAD, a multiple of 16.
//
//     queries    [token] [head] [HEAD] of f16
//     KV cache   [page] [KV head] [keys, values] [group of 8 positions], and then
//       as F16   [HEAD / 8 core matrices] [position] [8 elements]
//       as Q8_0  [HEAD / 32] of Q8Block
//
// No lane has registers for the accumulators of a head of 512, so such a head is stored and counted as two
// slices of 256. Each slice of the output is computed apart, from scores that cover both slices of the keys.
//
// A page of one head is one contiguous copy, and lands in the layout that the tensor cores read. The cache
// never holds NaN or infinity, so a probability of zero hides what an earlier sequence left in a page.
#pragma once

#include "arch/fragment.cuh"
#include "attention/q8_cache.cuh"
#include "common/step.cuh"
#include "platform/store.cuh"

enum Qkv { KEY, VALUE, QUERY };

enum class KvType { F16, Q8_0 };

// The head size and the KV cache's types, on which a layer's attention kernels are specialised.
template <int SIZE, KvType KEYS = KvType::F16, KvType VALUES = KvType::F16>
struct KvLayout {
  static constexpr int HEAD_SIZE = SIZE;
  static constexpr int SLICES = ceil_div(SIZE, HEAD_SLICE);
  static constexpr int HEAD = round_up(SIZE / SLICES, HEAD_PADDING);
  static_assert(HEAD % MMA_K == 0);

  static constexpr bool is_q8(Qkv part) {
    return part != QUERY && (part == KEY ? KEYS : VALUES) == KvType::Q8_0;
  }
  static_assert(SIZE % Q8_GROUP == 0 || !(is_q8(KEY) || is_q8(VALUE)));

  // The size, counted in f16, of one slice of the keys or the values. `positions` is a multiple of 8.
  static constexpr int f16_count(Qkv part, int positions) {
    return positions * (is_q8(part) ? HEAD / 2 + HEAD / Q8_GROUP : HEAD);
  }

  static constexpr int bytes(Qkv part, int positions) { return f16_count(part, positions) * sizeof(half); }
  static constexpr int position_bytes() { return SLICES * (bytes(KEY, 1) + bytes(VALUE, 1)); }

  // Q8_0 keys go through a Hadamard transform, of the largest power of two that divides the head size.
  static constexpr int HADAMARD_SIZE = KEYS == KvType::Q8_0 ? SIZE & -SIZE : 1;
};

// The keys and values of POSITIONS consecutive positions, as COUNT contiguous parts: every slice of the keys,
// and then one slice of the values. `offset` gives a part's offset in shared memory.
template <class Cache, int POSITIONS>
struct KvTile {
  static constexpr int COUNT = Cache::SLICES + 1;
  static constexpr int KEY_BYTES = Cache::bytes(KEY, POSITIONS), VALUE_BYTES = Cache::bytes(VALUE, POSITIONS);
  static constexpr int BYTES = Cache::SLICES * KEY_BYTES + VALUE_BYTES;
  static constexpr int LARGEST_PART = greatest(KEY_BYTES, VALUE_BYTES);

  const u8* sources[COUNT];  // each part's address in the cache

  static constexpr int offset(int index) { return index * KEY_BYTES; }
  static constexpr int bytes(int index) { return index < Cache::SLICES ? KEY_BYTES : VALUE_BYTES; }
};

// Finds the addresses of queries, keys and values, for the kernels that store or read them.
struct QkvStorage {
  const StepHeader* step;
  const TokenLocation* locations;
  half* queries;
  half* cache;
  int heads, kv_heads;

  int count(Qkv part) const { return part == QUERY ? heads : kv_heads; }

  // The flag that fails the step when a query, key or value lies beyond the range of f16.
  u32& fault() const { return step->results->attention_range; }

  TokenLocation location(int token) const {
    const int2 both = __ldg(reinterpret_cast<const int2*>(locations) + token);
    return {u32(both.x), both.y};
  }

  template <int HEAD>
  half* query(int token, int head) const {
    return queries + (i64(token) * heads + head) * HEAD;
  }

  template <class Cache>
  half* page(Qkv part, int page, int kv_head) const {
    constexpr int KEYS = Cache::f16_count(KEY, PAGE_TOKENS), VALUES = Cache::f16_count(VALUE, PAGE_TOKENS);
    const i64 index = i64(page) * kv_heads + kv_head;
    if constexpr (KEYS == VALUES) return cache + (index * 2 + part) * KEYS;
    return cache + index * (KEYS + VALUES) + part * KEYS;
  }

  // The Q8Block that holds `element` of the cache's row `row`.
  template <class Cache>
  Q8Block* block(Qkv part, int kv_head, u32 row, int element) const {
    half* row_group = page<Cache>(part, row / PAGE_TOKENS, kv_head) +
                      row % PAGE_TOKENS / CORE_MATRIX * Cache::f16_count(part, CORE_MATRIX);
    return reinterpret_cast<Q8Block*>(row_group) + element / Q8_GROUP;
  }

  // The address of one f16 element of one head of one token.
  struct Cell {
    half* address;
    bool exists;

    // Stores pairs of f16 from this element on. Returns false if one is not finite, which must fail the step.
    template <int N>
    [[nodiscard]] bool store(Words<N> pairs) const {
      // Infinity and NaN have an exponent of all ones, so adding one to it carries into the sign bit.
      u32 signs = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) signs |= (pairs.at[i] & 0x7c007c00) + 0x04000400;
      const bool finite = !(signs & 0x80008000);
      store_if(exists & finite, reinterpret_cast<Words<N>*>(address), pairs);
      return finite | !exists;
    }
  };

  // One f16 element of one head, across all tokens. An epilogue computes it once, outside its token loop.
  template <int HEAD>
  struct Column {
    half* first;
    u32 stride;  // the elements between tokens for a query, and between pages for a key or a value
    bool is_query;

    Cell cell(bool exists, int token, TokenLocation location) const {
      const u32 row = location.cache_row;
      const u32 in_page =
          row % PAGE_TOKENS / CORE_MATRIX * CORE_MATRIX * HEAD + row % CORE_MATRIX * CORE_MATRIX;
      half* address = first + u64(is_query ? token : row / PAGE_TOKENS) * stride + (is_query ? 0 : in_page);
      return {address, bool(exists & (location.cache_row != NO_ROW))};
    }
  };

  template <class Cache, int HEAD = Cache::HEAD>
  Column<HEAD> column(Qkv part, int head, u32 element) const {
    if (part == QUERY) return {query<HEAD>(0, head) + element, u32(heads * HEAD), true};
    constexpr int PAGE = Cache::f16_count(KEY, PAGE_TOKENS) + Cache::f16_count(VALUE, PAGE_TOKENS);
    const u32 in_page = element / CORE_MATRIX * CORE_MATRIX * CORE_MATRIX + element % CORE_MATRIX;
    return {page<Cache>(part, 0, head) + in_page, u32(kv_heads * PAGE), false};
  }
};
