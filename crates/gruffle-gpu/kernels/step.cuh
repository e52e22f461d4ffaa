// The description of a step, which the host uploads before the step's first kernel starts.
#pragma once

#include "arch/prelude.cuh"

// In host memory. The drawn tokens follow it.
struct Results {
  u32 attention_range;
  u32 non_finite_logits;

  u32* tokens() { return reinterpret_cast<u32*>(this + 1); }
};

// Items somewhere in the description. A graph's arguments are fixed, so what varies is found through these.
struct List {
  int offset, count;
};

// The start of the description.
struct Step {
  Results* results;
  List draws;

  template <class T>
  const T* at(int offset) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(this) + offset);
  }
};

// The cache row of a token that only pads the step to the size of a graph.
constexpr int NO_ROW = -1;

// Where a token stands in its sequence, and in the KV cache.
struct alignas(8) Place {
  int position, cache_row;
};
