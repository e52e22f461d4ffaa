// The GLU epilogue of the wgmma tier, which writes the next GEMM's f16 activations itself.
// matmul/epilogues.cuh describes the interface.
#pragma once

#include "arch/hopper.cuh"
#include "common/f16_activations.cuh"
#include "matmul/epilogues.cuh"

// Matrix rows 2p and 2p + 1 are the gate and the up of the column at index p of F16Activations' permuted
// order. If the last K block is at most half full, the matrix may have rows only for its first 64 columns.
template <class Activation>
struct ToGlu {
  F16Activations f16_out;   // the GEMM's output
  float* f32_out;           // the GEMV's output
  const float* inv_scales;  // see matmul/headroom.cuh
  int width;
  int half_block;  // the first column of a K block that has only half its rows, or else beyond all columns

  auto for_gemv(int row, int token) const {
    const int pair = row / 2, in_half = pair - half_block;
    const int column =
        F16Activations::column_at(in_half < 0 ? pair : half_block + in_half / 4 * CORE_MATRIX + in_half % 4);
    return [=, this](float2 acc) {
      if (column < width) f32_out[token * width + column] = gated<Activation>(acc.x, acc.y);
    };
  }

  // A strip makes one core matrix. In a half block it makes the left halves of two, and zeros their right halves.
  auto for_gemm(int row, int token) const {
    const int pair = row / STRIP * CORE_MATRIX;
    const bool is_half = pair >= half_block;
    half2* first =
        f16_out.at<half2>(token / CORE_MATRIX * CORE_MATRIX, is_half ? 2 * pair - half_block : pair) +
        (is_half ? quad_lane() / 2 * CREW + (lane_index() & ~2) : lane_index());
    return [=, this](const Patch& patch) {
      half2* to = first + patch.offset * BLOCK_K / 2;
      *to = transpose(half2::round(product(patch, 0), product(patch, 1)));
      store_if(is_half, reinterpret_cast<Words<1>*>(to + 2), {0});
    };
  }

 private:
  // An unbounded product is taken from the accumulators, so that the token's scale cannot overflow it.
  static float product(const Patch& patch, int i) {
    const float2 rows = patch.scaled(i);
    if constexpr (requires { Activation::multiplier(0); }) {
      return patch.acc[i].x * patch.acc[i].y * patch.inv_scales[i] * Activation::multiplier(rows.x);
    } else {
      return gated<Activation>(rows.x, rows.y) * patch.inv_scales[i];
    }
  }
};
