// A multistage mbarrier pipeline: a ring of stages in shared memory, which producer warps fill by TMA or
// cp.async, and consumer warps drain. Each stage has "full" barriers and an "empty" barrier.
//
// Each thread has its own copy of the Ring object, which holds that thread's current stage and phase.
#pragma once

#include "arch/hopper.cuh"

// Each stage is filled by PRODUCERS warps, and each of them has its own "full" barrier.
template <int PRODUCERS = 1>
class Ring {
 public:
  struct Barriers {
    MBarrier full[PRODUCERS], empty;
  };

  // Returns how many stages fit into `bytes`, with their barriers.
  static constexpr int stages_in(int bytes, int stage_bytes) {
    return bytes / (stage_bytes + sizeof(Barriers));
  }

  // Whole warps must construct a ring. The addresses go through a shuffle, or the compiler would derive them
  // anew for each stage.
  Ring(u8* stages, Barriers* barriers, int count, int stage_bytes)
      : stages_(warp_uniform(shared_address(stages))),
        barriers_(warp_uniform(shared_address(barriers))),
        count_(count),
        stage_bytes_(stage_bytes) {}

  // Places the barriers after the stages.
  Ring(u8* memory, int count, int stage_bytes)
      : Ring(memory, reinterpret_cast<Barriers*>(memory + count * stage_bytes), count, stage_bytes) {}

  // One warp must call this, before a barrier. A stage is empty again once `releasing_threads` threads have
  // released it. Each producer arrives once for a stage, but the last may be several threads.
  void initialize(int releasing_threads, int last_producer_threads = 1) const {
    elect_one([&] {
      for (int stage = 0; stage < count_; ++stage) {
        for (int producer = 0; producer < PRODUCERS; ++producer)
          barriers(stage).full[producer].initialize(producer + 1 < PRODUCERS ? 1 : last_producer_threads);
        barriers(stage).empty.initialize(releasing_threads);
      }
    });
    fence_proxy_async();
  }

  struct ProducerStage {
    u8* bytes;
    MBarrier* full;  // one barrier for each producer
  };

  // Waits for the next stage to be empty.
  __forceinline__ ProducerStage acquire() {
    Barriers& current = barriers(stage_);
    current.empty.wait(phase_ ^ 1);
    return {shared_pointer<u8>(advance()), current.full};
  }

  // Acquires the next stage, and has one lane call `copy(stage, full)`, which must start TMA copies of
  // `bytes` in all. A whole warp must call this.
  template <int PRODUCER = 0>
  __forceinline__ void fill(int bytes, auto copy) {
    const ProducerStage stage = acquire();
    elect_one([&] {
      stage.full[PRODUCER].arrive_expect_tx(bytes);
      copy(stage.bytes, stage.full[PRODUCER]);
    });
  }

  // Limits the bytes in flight. Producer 0 calls this before it fills a stage with about `bytes`. Copies
  // beyond what saturates memory only queue, and under PDL they delay every load of the previous kernel.
  void throttle(int bytes) const {
    constexpr int IN_FLIGHT_BYTES = 36000;
    const int depth = min(count_, greatest(2, ceil_div(IN_FLIGHT_BYTES, bytes)));
    const bool same_phase = stage_ >= depth;
    barriers(stage_ - depth + (same_phase ? 0 : count_)).full[0].wait(phase_ ^ !same_phase);
  }

  struct ConsumerStage {
    u32 address, empty;

    const u8* bytes() const { return shared_pointer<u8>(address); }

    // Each thread that read the stage must release it. Racecheck cannot follow one lane that arrives for its
    // whole warp.
    void release() const { shared_pointer<MBarrier>(empty)->arrive(); }
  };

  // Waits for the next stage to be full.
  ConsumerStage wait_full() {
    Barriers& current = barriers(stage_);
    for (int producer = 0; producer < PRODUCERS; ++producer) current.full[producer].wait(phase_);
    return {advance(), shared_address(&current.empty)};
  }

 private:
  Barriers& barriers(int stage) const {
    return *shared_pointer<Barriers>(barriers_ + stage * u32(sizeof(Barriers)));
  }

  u32 advance() {
    const u32 address = stages_ + stage_ * stage_bytes_;
    if (++stage_ == count_) {
      stage_ = 0;
      phase_ ^= 1;
    }
    return address;
  }

  u32 stages_, barriers_;
  int count_, stage_bytes_;
  int stage_ = 0;
  u32 phase_ = 0;
};
