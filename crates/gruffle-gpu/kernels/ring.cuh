// A ring of slots in shared memory, which the copy engine fills and warps drain.
//
// Each thread has its own copy of this object, and so its own place in the ring.
#pragma once

#include "arch/hopper.cuh"

// Each slot is filled from SOURCES places, by a warp each.
template <int SOURCES = 1>
class Ring {
 public:
  struct Barriers {
    Barrier full[SOURCES], empty;
  };

  // How many slots fit into `bytes`, with their barriers.
  static constexpr int slots_in(int bytes, int slot_bytes) { return bytes / (slot_bytes + sizeof(Barriers)); }

  // By whole warps. The addresses go through a shuffle, or the compiler would derive them anew for each slot.
  Ring(u8* slots, Barriers* barriers, int count, int slot_bytes)
      : slots_(from_first_lane(shared_address(slots))),
        barriers_(from_first_lane(shared_address(barriers))),
        count_(count),
        slot_bytes_(slot_bytes) {}

  // With the barriers after the slots.
  Ring(u8* memory, int count, int slot_bytes)
      : Ring(memory, reinterpret_cast<Barriers*>(memory + count * slot_bytes), count, slot_bytes) {}

  // By one warp, before a barrier. A slot is empty again once so many threads have released it.
  void initialize(int releasing_threads) const {
    by_one_lane([&] {
      for (int slot = 0; slot < count_; ++slot) {
        for (int source = 0; source < SOURCES; ++source) barriers(slot).full[source].initialize(1);
        barriers(slot).empty.initialize(releasing_threads);
      }
    });
    fence_shared_for_async();
  }

  struct Filling {
    u8* bytes;
    Barrier* full;  // one for each source
  };

  // Waits for the next slot to be empty.
  __forceinline__ Filling claim() {
    Barriers& own = barriers(slot_);
    own.empty.wait(lap_ ^ 1);
    return {shared_pointer<u8>(advance()), own.full};
  }

  // By a whole warp. Once the next slot is empty, one lane calls `copy(slot, barrier)`, which copies `bytes`.
  template <int SOURCE = 0>
  __forceinline__ void fill(int bytes, auto copy) {
    const Filling slot = claim();
    by_one_lane([&] {
      slot.full[SOURCE].arrive_expecting(bytes);
      copy(slot.bytes, slot.full[SOURCE]);
    });
  }

  // Before source 0 fills a slot with about `bytes`: waits until little enough is on its way. Copies beyond
  // what keeps memory busy only queue, and hold up every load that the kernel before this one waits for.
  void pace(int bytes) const {
    constexpr int ENOUGH_BYTES = 36000;
    const int depth = min(count_, greatest(2, divide_up(ENOUGH_BYTES, bytes)));
    const bool same_lap = slot_ >= depth;
    barriers(slot_ - depth + (same_lap ? 0 : count_)).full[0].wait(lap_ ^ !same_lap);
  }

  struct Draining {
    u32 address, empty;

    const u8* bytes() const { return shared_pointer<u8>(address); }

    // By each thread that read the slot. Racecheck would not follow one lane that spoke for its warp.
    void release() const { shared_pointer<Barrier>(empty)->arrive(); }
  };

  // Waits for the next slot to be full.
  Draining drain() {
    Barriers& own = barriers(slot_);
    for (int source = 0; source < SOURCES; ++source) own.full[source].wait(lap_);
    return {advance(), shared_address(&own.empty)};
  }

 private:
  Barriers& barriers(int slot) const {
    return *shared_pointer<Barriers>(barriers_ + slot * u32(sizeof(Barriers)));
  }

  u32 advance() {
    const u32 address = slots_ + slot_ * slot_bytes_;
    if (++slot_ == count_) slot_ = 0, lap_ ^= 1;
    return address;
  }

  u32 slots_, barriers_;
  int count_, slot_bytes_;
  int slot_ = 0;
  u32 lap_ = 0;
};
