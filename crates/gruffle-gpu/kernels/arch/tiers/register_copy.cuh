// AsyncCopy for the tiers without cp.async. Registers hold the bytes while the thread does other work.
#pragma once

#include "arch/prelude.cuh"

template <int BYTES, int COPIERS>
class AsyncCopy {
 public:
  AsyncCopy() = default;

  AsyncCopy(u8* to, const u8* from, int bytes = BYTES) : to_(to + first()), bytes_(bytes - first()) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      held_[i] = exists(i) ? item<Words<4>>(from + first(), i * COPIERS) : Words<4>{};
    }
  }

  void finish() const {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if (exists(i)) item<Words<4>>(to_, i * COPIERS) = held_[i];
    }
  }

 private:
  static constexpr int LOADS = ceil_div(BYTES, 16 * COPIERS);

  static int first() { return threadIdx.x % COPIERS * 16; }
  bool exists(int i) const { return i * COPIERS * 16 < bytes_; }

  Words<4> held_[LOADS];
  u8* to_;
  int bytes_;
};

template <int PENDING>
inline void wait_for_copies() {}
