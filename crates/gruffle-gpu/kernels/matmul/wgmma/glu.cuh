// The GLU epilogue of the wgmma tier, which writes the next GEMM's f16 activations itself.
// matmul/epilogues.cuh describes the interface.
#pragma once

#include "arch/hopper.cuh"
#include "common/f16_activations.cuh"
#include "matmul/epilogues.cuh"

// Matrix rows 2p and 2p + 1 are the gate and the up of the column at index p of F16Activations' permuted
// order.
template <class Activation>
struct ToGlu {
  F16Activations f16_out;  // the GEMM's output
  float* f32_out;          // the GEMV's output
  i64 width;
  const float* inv_scales;  // see matmul/headroom.cuh

  auto for_gemv(int row) const {
    const int column = F16Activations::column_at(row / 2);
    return [=, this](float2 acc) {
      if (column < width) f32_out[column] = gated<Activation>(acc.x, acc.y);
    };
  }

  auto for_gemm(int row, int token) const {
    half2* first =
        f16_out.at<half2>(token / CORE_MATRIX * CORE_MATRIX, row / STRIP * CORE_MATRIX) + lane_index();
    return [=, this](const Patch& patch) {
      const auto product = [&](int i) {
        return patch.acc[i].x * patch.acc[i].y * patch.inv_scales[i] *
               Activation::multiplier(patch.scaled(i).x);
      };
      first[patch.offset * BLOCK_K / 2] = transpose(half2::round(product(0), product(1)));
    };
  }
};
