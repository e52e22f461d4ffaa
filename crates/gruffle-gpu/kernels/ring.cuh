// A ring of slots in shared memory, which the copy engine fills and warps drain.
//
// Each thread has its own copy of this object, and so its own place in the ring.
#pragma once

#include "arch/sync.cuh"

class Ring {
 public:
  struct Barriers {
    Barrier full, empty;
  };

  // How many slots fit into `bytes`, with their barriers.
  static constexpr int slots_in(int bytes, int slot_bytes) { return bytes / (slot_bytes + sizeof(Barriers)); }

  Ring(u8* slots, Barriers* barriers, int count, int slot_bytes)
      : slots_(slots), barriers_(barriers), count_(count), slot_bytes_(slot_bytes) {}

  // With the barriers after the slots.
  Ring(u8* memory, int count, int slot_bytes)
      : Ring(memory, reinterpret_cast<Barriers*>(memory + count * slot_bytes), count, slot_bytes) {}

  // By one warp, before a barrier. A slot is full after `fillers` calls of `fill`, and empty again after
  // `drainers` calls of `release`.
  void initialize(int fillers, int drainers) const {
    for (int slot = lane_index(); slot < count_; slot += LANES) {
      barriers_[slot].full.initialize(fillers);
      barriers_[slot].empty.initialize(drainers);
    }
    fence_shared_for_async();
  }

  // By a whole warp. Once the next slot is empty, one lane calls `copy(slot, barrier)`, which copies `bytes`.
  __forceinline__ void fill(int bytes, auto copy) {
    Barriers& barriers = barriers_[slot_];
    barriers.empty.wait(lap_ ^ 1);
    u8* slot = advance();
    if (is_elected()) {
      barriers.full.arrive_expecting(bytes);
      copy(slot, barriers.full);
    }
  }

  struct Draining {
    const u8* bytes;
    Barrier* empty;

    // By a whole warp, once it has read the slot.
    void release() const {
      sync_warp();
      if (is_elected()) empty->arrive();
    }
  };

  // Waits for the next slot to be full.
  Draining drain() {
    Barriers& barriers = barriers_[slot_];
    barriers.full.wait(lap_);
    return {advance(), &barriers.empty};
  }

 private:
  u8* advance() {
    u8* bytes = slots_ + slot_ * slot_bytes_;
    if (++slot_ == count_) slot_ = 0, lap_ ^= 1;
    return bytes;
  }

  u8* slots_;
  Barriers* barriers_;
  int count_, slot_bytes_;
  int slot_ = 0;
  u32 lap_ = 0;
};
