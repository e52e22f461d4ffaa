// Activations as the int8 GEMM reads them (operand B). Each k-step of 32 columns has an f32 absmax scale, and
// each token has a further scale, which is its norm's factor.
//
//     [K block] [8 tokens] Int8Tile
//
// Any tile of tokens is then one contiguous copy for each K block.
#pragma once

#include "common/reduce.cuh"
#include "matmul/prologue.cuh"
#include "weights/as_int8.cuh"

// A lane's four quantized columns. Eight neighbouring lanes hold one k-step.
struct Quantized {
  u32 bytes;
  // The k-step's scale, and the sums of its 32 and of its first 16 values as rounded. The weights' offsets
  // multiply these sums.
  float scale, sum, first_half_sum;

  // Quantizes by absmax. A whole warp must call this. NaN and infinity propagate into the scale.
  static Quantized of(float4 x) {
    const auto abs_bits = [](float value) { return __float_as_uint(fabsf(value)); };
    const u32 absmax_bits =
        reduce_lanes<8>(max(max(abs_bits(x.x), abs_bits(x.y)), max(abs_bits(x.z), abs_bits(x.w))), Max{});
    // The lower limit keeps the scale's reciprocal finite.
    const float scale = __uint_as_float(max(absmax_bits, abs_bits(0x1p-119f))) * (1.0f / 127);
    const float inv_scale = fast_reciprocal(scale);
    const auto rounded = [&](float value) { return __float_as_uint(value * inv_scale + MAGIC_FLOAT); };
    const u32 bytes = __byte_perm(__byte_perm(rounded(x.x), rounded(x.y), 0x40),
                                  __byte_perm(rounded(x.z), rounded(x.w), 0x40), 0x5410);
    const int own = reduce_lanes<4>(dot4(bytes, 0x01010101, 0), Plus{});
    const int other = shuffle_xor(own, 4);
    return {bytes, scale, (own + other) * scale, (threadIdx.x % 8 < 4 ? own : other) * scale};
  }
};

// One K block of eight tokens.
struct alignas(16) Int8Tile {
  Words<4> core_matrices[2 * INT8_K_STEPS][CORE_MATRIX];
  float scales[INT8_K_STEPS][CORE_MATRIX], sums[INT8_K_STEPS][CORE_MATRIX],
      first_half_sums[INT8_K_STEPS][CORE_MATRIX];
};

struct Int8Activations {
  u8* bytes;
  float* scales;
  i64 k_block_bytes;

  Int8Tile* at(int token, int k_block) const {
    return reinterpret_cast<Int8Tile*>(bytes + k_block * k_block_bytes) + token / CORE_MATRIX;
  }
};
