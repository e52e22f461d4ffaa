// A resident matrix: up to three runs of strips, each in its own format, as queries, keys and values may be.
#pragma once

#include "weights/slab.cuh"

struct Matrix {
  const u8* slabs;
  const float* row_scales;  // what undoes the scaling of each row
  int run_ends[3];          // in strips
  int chunks;               // slabs in a strip

  // Calls `use<Slab>(first slab)` for a strip.
  template <class Format, class... Later>
  __forceinline__ void with_strip(int strip, auto use, int run = 0, i64 skipped_bytes = 0) const {
    using Slab = typename Format::Slab;
    const int start = run ? run_ends[run - 1] : 0;
    const i64 strip_bytes = chunks * Slab::BYTES;
    if constexpr (sizeof...(Later) > 0) {
      if (strip >= run_ends[run]) {
        return with_strip<Later...>(strip, use, run + 1,
                                    skipped_bytes + (run_ends[run] - start) * strip_bytes);
      }
    }
    use.template operator()<Slab>(slabs + skipped_bytes + (strip - start) * strip_bytes);
  }

  // Of an even row and the next.
  float2 scales(int row) const { return __ldg(reinterpret_cast<const float2*>(row_scales + row)); }
};
