// How a warp of attention/split.cuh gets its keys and values on the wgmma tier: from the copy engine.
#pragma once

#include "ring.cuh"

template <int SLOTS, class Parts>
class BulkFeed {
 public:
  using State = Ring<>::Barriers[SLOTS];

  BulkFeed(u8* slots, State& barriers) : filling_(slots, barriers, SLOTS, Parts::BYTES), draining_(filling_) {
    filling_.initialize(1);
    sync_warp();
  }

  // Starts to fill the next slot.
  __forceinline__ void fetch(const Parts& parts) {
    filling_.fill(Parts::BYTES, [&](u8* slot, Barrier& full) {
#pragma unroll
      for (int i = 0; i < Parts::COUNT; ++i)
        stream_async(slot + Parts::offset(i), parts.sources[i], Parts::bytes(i), full);
    });
  }

  // In place of a fetch past the end.
  void skip() {}

  // Waits for the oldest slot, and lends it to `use`.
  __forceinline__ void drain(auto use) {
    const Ring<>::Draining slot = draining_.drain();
    use(slot.bytes());
    // Only this warp writes the slot again, so one lane can release it.
    sync_warp();
    by_one_lane([&] { slot.release(); });
  }

  // After the slots have served as plain memory, and before a barrier.
  void restart() { fence_shared_for_async(); }

 private:
  Ring<> filling_, draining_;
};
