// The Q8_0 KV cache: absmax quantization, and the Hadamard transform that first spreads the keys' outliers.
// gruffle-core's kv.rs defines the arithmetic, which this file follows to the bit.
#pragma once

#include "arch/fragment.cuh"
#include "common/reduce.cuh"

// One quantization group of 32 elements, for eight positions. It is two core matrices of 16-bit cells, so
// that ldmatrix loads and transposes it like f16. Cell i of a position has the codes of elements i and
// 16 + i, each plus 128.
struct Q8Block {
  Words<4> core_matrices[2][CORE_MATRIX];
  half scales[CORE_MATRIX];

  static constexpr int SCALES = 2 * CORE_MATRIX_BYTES;  // the byte offset of `scales`

  // Quantizes and stores one position's group. A whole warp calls it, and each 16 lanes have the pairs of one
  // group, in order. `block` may be null.
  static __forceinline__ void store(Q8Block* block, int position, float2 pair) {
    const float absmax = reduce_lanes<Q8_GROUP / 2>(fmaxf(fabsf(pair.x), fabsf(pair.y)), Max{});
    const half scale = {u16(half2::round(fminf((absmax + 127 * 0x1p-24f) * (1.0f / 127), 515.5f), 0).bits)};
    const auto code = [inv_scale = 1 / float(scale)](float x) {
      return u32(__float2int_rn(x * inv_scale) + 128);
    };
    const u32 codes = code(pair.x) | code(pair.y) << 16;
    const u32 cells = codes | shuffle_xor(codes, Q8_GROUP / 4) << 8;
    const int lane = lane_index() % (Q8_GROUP / 2);
    if (block && lane < Q8_GROUP / 4) block->core_matrices[lane / 4][position].at[lane % 4] = cells;
    if (block && lane == 0) block->scales[position] = scale;
  }
};

// The fast Walsh-Hadamard transform of each SIZE elements of a head, divided by SIZE. A whole warp calls it,
// with the head's pairs dealt round-robin to its lanes.
template <int SIZE, int PER_LANE>
__forceinline__ void hadamard(float (&x)[PER_LANE]) {
#pragma unroll
  for (int stride = 1; stride < SIZE; stride *= 2) {
    const int in_lane = stride == 1 ? 1 : stride / (2 * LANES) * 2;
    float partners[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) partners[i] = in_lane ? x[i ^ in_lane] : shuffle_xor(x[i], stride / 2);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      const bool is_second = in_lane ? i & in_lane : lane_index() & stride / 2;
      x[i] = partners[i] + (is_second ? -x[i] : x[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) x[i] *= 1.0f / SIZE;
}
