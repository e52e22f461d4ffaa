// A resident matrix: up to MAX_FORMATS runs of strips, each in its own format, as a fused QKV needs.
#pragma once

#include "weights/slab.cuh"

struct Matrix {
  const u8* slabs;
  const float* row_scales;       // the factor that undoes each row's power-of-two scaling
  const float* row_biases;       // null without a bias
  int format_ends[MAX_FORMATS];  // the end of each format's run, in strips
  int k_blocks;                  // the number of slabs in a strip

  // Dispatches on a strip's format: calls `use<Slab>(slabs)` with the address of the strip's first slab.
  template <class Format, class... Later>
  __forceinline__ void with_strip(int strip, auto use, int run = 0, i64 skipped_bytes = 0) const {
    using Slab = typename Format::Slab;
    const int start = run ? format_ends[run - 1] : 0;
    const i64 strip_bytes = k_blocks * Slab::BYTES;
    if constexpr (sizeof...(Later) > 0) {
      if (strip >= format_ends[run]) {
        return with_strip<Later...>(strip, use, run + 1,
                                    skipped_bytes + (format_ends[run] - start) * strip_bytes);
      }
    }
    use.template operator()<Slab>(slabs + skipped_bytes + (strip - start) * strip_bytes);
  }

  // Returns the scales of an even row and the next.
  float2 scales(int row) const { return __ldg(reinterpret_cast<const float2*>(row_scales + row)); }

  // Returns the biases of an even row and the next.
  float2 biases(int row) const {
    return row_biases ? __ldg(reinterpret_cast<const float2*>(row_biases + row)) : float2{};
  }
};
