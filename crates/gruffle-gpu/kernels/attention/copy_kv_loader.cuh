// The KV loader of attention/decode.cuh for tiers without TMA: a crew's multistage pipeline of cp.async, or
// of copies through registers. attention/tma_kv_loader.cuh has the same interface.
#pragma once

#include "tier.cuh"

// cp.async waits by counting groups, so fetches and skips must stay STAGES ahead of the calls of `wait_full`.
template <int STAGES, class KvTile>
class CopyKvLoader {
 public:
  struct State {};

  CopyKvLoader(u8* stages, State&) : stages_(stages) {}

  // Starts to fill the next stage.
  __forceinline__ void fetch(const KvTile& tile) {
    u8* stage = advance(write_stage_);
#pragma unroll
    for (int i = 0; i < KvTile::COUNT; ++i)
      PartCopy(stage + KvTile::offset(i), tile.sources[i], KvTile::bytes(i)).finish();
  }

  // Replaces a fetch past the end by empty groups, which keep the count right.
  void skip() {
    for (int part = 0; part < KvTile::COUNT; ++part) PartCopy(nullptr, nullptr, 0).finish();
  }

  // Waits for the oldest stage, and lends it to `use`.
  __forceinline__ void wait_full(auto use) {
    wait_for_copies<KvTile::COUNT*(STAGES - 1)>();
    sync_warp();
    use(advance(read_stage_));
    sync_warp();
  }

  void restart() {}

 private:
  using PartCopy = AsyncCopy<KvTile::LARGEST_PART, CREW>;

  u8* advance(int& index) const {
    settle(index);  // Without this, each address in a lone stage takes a register.
    u8* stage = stages_ + index * KvTile::BYTES;
    if (++index == STAGES) index = 0;
    return stage;
  }

  u8* stages_;
  int write_stage_ = 0, read_stage_ = 0;
};
