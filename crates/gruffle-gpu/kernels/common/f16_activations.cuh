// Activations as the f16 GEMMs read them (operand B), with an f32 scale for each token.
//
//     [K block] [8 tokens] [16 core matrices] [token] [8 values]
//
// Any tile of tokens is then one contiguous copy for each K block, and lands ready for the tensor cores.
// Within a K block the columns are permuted to match weights/slab.cuh: column 32t + 2j + e is value 2t + e of
// core matrix j.
//
// Activations that are yet to be gathered lie by token instead, as [K block] [token] [128 permuted values].
#pragma once

#include "arch/fragment.cuh"

struct F16Activations {
  u8* bytes;
  float* scales;
  i64 k_block_bytes;

  static constexpr int TOKEN_BYTES = BLOCK_K * sizeof(half);

  // Returns the index of a column in the permuted order.
  static int permuted_index(u32 column) {
    return column / BLOCK_K * BLOCK_K + column % 32 / 2 * CORE_MATRIX + column % BLOCK_K / 32 * 2 +
           column % 2;
  }

  // Returns the column at an index of the permuted order.
  static constexpr int column_at(u32 permuted) {
    return permuted / BLOCK_K * BLOCK_K + permuted % CORE_MATRIX / 2 * 32 +
           permuted % BLOCK_K / CORE_MATRIX * 2 + permuted % 2;
  }

  template <class T>
  T* at(u32 token, u32 permuted) const {
    const u32 in_eight = permuted % BLOCK_K / CORE_MATRIX * CORE_MATRIX_BYTES +
                         (token % CORE_MATRIX * CORE_MATRIX + permuted % CORE_MATRIX) * sizeof(half);
    return reinterpret_cast<T*>(bytes + permuted / BLOCK_K * k_block_bytes +
                                i64(token / CORE_MATRIX) * CORE_MATRIX * TOKEN_BYTES + in_eight);
  }

  template <class T>
  T* at_by_token(u32 token, u32 permuted) const {
    return reinterpret_cast<T*>(bytes + permuted / BLOCK_K * k_block_bytes + i64(token) * TOKEN_BYTES +
                                permuted % BLOCK_K * sizeof(half));
  }
};
