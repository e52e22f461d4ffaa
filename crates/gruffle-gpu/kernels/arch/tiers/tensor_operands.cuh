// Operands as the tensor cores take them.
#pragma once

#include "arch/cores.cuh"
#include "arch/halves.cuh"
#include "platform/tensor.cuh"

using Left = Fragment;

struct Right {
  Words<2> cores;

  template <CoreRows ROWS = CoreRows::ALONG>
  static Right load(const u8* first, int along) {
    const int lane = lane_index();
    return {ldmatrix_x2<ROWS == CoreRows::ACROSS>(first + lane / CORE % 2 * along + lane % CORE * 16)};
  }
};

template <CoreRows ROWS>
class CodedRight {
 public:
  CodedRight(const u8* first, int along, const u8* scales) : cells_(Right::load<ROWS>(first, along).cores) {
#pragma unroll
    for (int core = 0; core < 2; ++core) {
      scales_[core] = ROWS == CoreRows::ALONG ? half2::both(item<u16>(scales, core_row()))
                                              : item<half2>(scales + core * along, quad_lane());
    }
  }

  Right operator[](int byte) const {
    return {decode(cells_.at[0], byte, scales_[0]).bits, decode(cells_.at[1], byte, scales_[1]).bits};
  }

 private:
  Words<2> cells_;
  half2 scales_[2];
};
