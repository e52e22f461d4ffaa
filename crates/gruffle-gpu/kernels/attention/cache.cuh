// Where queries, keys and values are kept, as f16. Each head is padded with zeros to HEAD, a multiple of 16.
//
//     queries   [token] [head] [HEAD]
//     KV cache  [page] [KV head] [keys, values] [8 positions] [HEAD / 8 cores] [position] [8 elements]
//
// A page of one head is one copy, and lands ready for the tensor cores. The cache never holds NaN or infinity,
// so a weight of zero is enough to hide what an earlier sequence left in a page.
#pragma once

#include "arch/mma.cuh"
#include "step.cuh"

enum Part { KEY, VALUE, QUERY };

struct Heads {
  const Step* step;
  const Place* places;
  half* queries;
  half* cache;
  int heads, kv_heads;

  int count(Part part) const { return part == QUERY ? heads : kv_heads; }

  Place place(int token) const {
    const int2 both = __ldg(reinterpret_cast<const int2*>(places) + token);
    return {both.x, both.y};
  }

  template <int HEAD>
  half* query(int token, int head) const {
    return queries + (i64(token) * heads + head) * HEAD;
  }

  template <int HEAD>
  half* page(Part part, int page, int kv_head) const {
    return cache + ((i64(page) * kv_heads + kv_head) * 2 + part) * (PAGE_TOKENS * HEAD);
  }

  template <int HEAD, class T>
  T* at(Part part, int head, u32 element, int token, Place place) const {
    const u32 row = place.cache_row, in_page = row % PAGE_TOKENS;
    const u32 offset = in_page / CORE * CORE * HEAD + (element / CORE * CORE + in_page % CORE) * CORE + element % CORE;
    return reinterpret_cast<T*>(part == QUERY ? query<HEAD>(token, head) + element
                                              : page<HEAD>(part, row / PAGE_TOKENS, head) + offset);
  }

  // Rounds to f16. What does not fit fails the step.
  half2 narrow(float2 x) const {
    if (fabsf(x.x) <= HALF_MAX && fabsf(x.y) <= HALF_MAX) return half2::round(x.x, x.y);
    step->results->attention_range = 1;
    return {};
  }
};
