// The MMA operands of the tiers with tensor cores, which load operand B with ldmatrix.
#pragma once

#include "arch/f16.cuh"
#include "arch/fragment.cuh"
#include "platform/tensor.cuh"

using FragmentA = Fragment;

struct FragmentB {
  Words<2> regs;

  template <Major MAJOR = Major::K_MAJOR>
  static FragmentB load(const u8* first, int k_stride) {
    const int lane = lane_index();
    return {ldmatrix_x2<MAJOR == Major::MN_MAJOR>(first + lane / CORE_MATRIX % 2 * k_stride +
                                                  lane % CORE_MATRIX * 16)};
  }
};

template <Major MAJOR>
class Q8FragmentB {
 public:
  Q8FragmentB(const u8* first, int k_stride, const u8* scales)
      : codes_(FragmentB::load<MAJOR>(first, k_stride).regs) {
#pragma unroll
    for (int k_half = 0; k_half < 2; ++k_half) {
      scales_[k_half] = MAJOR == Major::K_MAJOR ? half2::both(item<u16>(scales, fragment_row()))
                                                : item<half2>(scales + k_half * k_stride, quad_lane());
    }
  }

  FragmentB operator[](int byte) const {
    return {dequantize_q8(codes_.at[0], byte, scales_[0]).bits,
            dequantize_q8(codes_.at[1], byte, scales_[1]).bits};
  }

 private:
  Words<2> codes_;
  half2 scales_[2];
};
