// The KV loader of attention/decode.cuh for tiers with TMA: an mbarrier pipeline in which one warp is both
// the producer and the consumer.
#pragma once

#include "common/ring.cuh"

template <int STAGES, class KvTile>
class TmaKvLoader {
 public:
  using State = Ring<>::Barriers[STAGES];

  TmaKvLoader(u8* stages, State& barriers)
      : producer_(stages, barriers, STAGES, KvTile::BYTES), consumer_(producer_) {
    producer_.initialize(1);
    sync_warp();
  }

  // Starts to fill the next stage.
  __forceinline__ void fetch(const KvTile& tile) {
    producer_.fill(KvTile::BYTES, [&](u8* stage, MBarrier& full) {
#pragma unroll
      for (int i = 0; i < KvTile::COUNT; ++i)
        tma_load_evict_first(stage + KvTile::offset(i), tile.sources[i], KvTile::bytes(i), full);
    });
  }

  // A fetch past the end needs no replacement, since each stage has its own mbarrier.
  void skip() {}

  // Waits for the oldest stage, and lends it to `use`.
  __forceinline__ void wait_full(auto use) {
    const Ring<>::ConsumerStage stage = consumer_.wait_full();
    use(stage.bytes());
    // Only this warp refills the stage, so one lane can release it.
    sync_warp();
    elect_one([&] { stage.release(); });
  }

  // Orders ordinary accesses to the stages before the next task's TMA writes. A block barrier must follow.
  void restart() { fence_proxy_async(); }

 private:
  Ring<> producer_, consumer_;
};
