// The counterpart of attention/bulk_feed.cuh for tiers without a copy engine.
#pragma once

#include "tier.cuh"

// Waits count copies, so each drain must follow SLOTS more fetches and skips than drains.
template <int SLOTS, class Parts>
class PlainFeed {
 public:
  struct State {};

  PlainFeed(u8* slots, State&) : slots_(slots) {}

  __forceinline__ void fetch(const Parts& parts) {
    u8* slot = advance(filling_);
#pragma unroll
    for (int i = 0; i < Parts::COUNT; ++i)
      PartCopy(slot + Parts::offset(i), parts.sources[i], Parts::bytes(i)).finish();
  }

  void skip() {
    for (int part = 0; part < Parts::COUNT; ++part) PartCopy(nullptr, nullptr, 0).finish();
  }

  __forceinline__ void drain(auto use) {
    wait_for_copies<Parts::COUNT*(SLOTS - 1)>();
    sync_warp();
    use(advance(draining_));
    sync_warp();
  }

  void restart() {}

 private:
  using PartCopy = Copy<Parts::LARGEST, CREW>;
  u8* advance(int& index) const {
    settle(index);  // or each address in a lone slot takes a register
    u8* slot = slots_ + index * Parts::BYTES;
    if (++index == SLOTS) index = 0;
    return slot;
  }

  u8* slots_;
  int filling_ = 0, draining_ = 0;
};
