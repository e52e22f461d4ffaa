// Keys and values as Q8_0. gruffle-core's kv.rs defines the arithmetic, which this follows to the bit.
#pragma once

#include "arch/cores.cuh"
#include "reduce.cuh"

// The elements that share a scale.
constexpr int CODE_GROUP = 32;

// One group of eight positions. It is two cores of 16-bit cells, so that the instructions which load and
// transpose f16 move it too: cell i of a position has the codes of elements i and 16 + i, each plus 128.
struct CodeBlock {
  Words<4> cores[2][CORE];
  half scales[CORE];

  static constexpr int SCALES = 2 * CORE_BYTES;  // their offset

  // By a whole warp, each 16 lanes of which have the pairs of one group, in order. `block` may be null.
  static __forceinline__ void store(CodeBlock* block, int position, float2 pair) {
    const float largest = reduce_lanes<CODE_GROUP / 2>(fmaxf(fabsf(pair.x), fabsf(pair.y)), Larger{});
    const half scale = {u16(half2::round(fminf((largest + 127 * 0x1p-24f) * (1.0f / 127), 515.5f), 0).bits)};
    const auto code = [inverse = 1 / float(scale)](float x) {
      return u32(__float2int_rn(x * inverse) + 128);
    };
    const u32 own = code(pair.x) | code(pair.y) << 16, cells = own | exchange(own, CODE_GROUP / 4) << 8;
    const int lane = lane_index() % (CODE_GROUP / 2);
    if (block && lane < CODE_GROUP / 4) block->cores[lane / 4][position].at[lane % 4] = cells;
    if (block && lane == 0) block->scales[position] = scale;
  }
};

// Replaces each RUN elements of a head by their Hadamard transform, over RUN. By a whole warp, whose lanes
// have a pair each, in turn.
template <int RUN, int EACH>
__forceinline__ void mix(float (&x)[EACH]) {
#pragma unroll
  for (int stride = 1; stride < RUN; stride *= 2) {
    const int in_lane = stride == 1 ? 1 : stride / (2 * LANES) * 2;
    float others[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) others[i] = in_lane ? x[i ^ in_lane] : exchange(x[i], stride / 2);
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const bool is_second = in_lane ? i & in_lane : lane_index() & stride / 2;
      x[i] = others[i] + (is_second ? -x[i] : x[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i) x[i] *= 1.0f / RUN;
}
