// The kernels around a mixture whose experts the GPU only caches. The CPU computes the misses while the GPU computes
// the hits, and the two meet in a mailbox in pinned memory, so a step is still one graph. A mixture without misses
// does not touch the bus.
//
// Maths:  PostMisses hands over each missed assignment with its token's input. AddMisses adds the CPU's weighted
//         sums to the GPU's, in which a miss had a weight of zero: see moe/slots.cuh.
// Layout: rows of f32. The CPU clears the misses that it has taken, and then the request.
// Grid:   PostMisses has a block for each token. AddMisses has a few that take the tokens round-robin, since each
//         polls across the bus.
// Limit:  the latency of the bus.
#pragma once

#include "common/step.cuh"
#include "matmul/prologue.cuh"
#include "moe/route.cuh"
#include "moe/slots.cuh"
#include "platform/store.cuh"

struct PostedMiss {
  u32 expert_plus_one;  // zero for a hit
  float weight;
};

struct Mailbox {
  u64* request;        // the mixture in the high half and its tokens in the low, or zero once it is answered
  PostedMiss* misses;  // one for each assignment
  float* inputs;
  const float* sums;
  u32* has_missed;  // on the device: a flag for each token
};

template <class Router, class Prologue>
struct PostMisses {
  Router router;
  Prologue prologue;
  ExpertSlots slots;
  Mailbox mailbox;
  const TokenLocation* locations;
  u32* uses;        // counts each expert's assignments; null if the host does
  u32* all_misses;  // counts the step's misses, along with `uses`
  u32* counters;    // zeros: the blocks that have ended, and whether any had a miss
  u64 request;

  void run() const {
    pdl_launch_dependents();
    const int token = blockIdx.x;
    const bool is_padding = locations[token].cache_row == NO_ROW;
    pdl_wait();
    const bool has_missed = reduce_block(u32(warp_index() == 0 && !is_padding && post(token)), Max{});
    if (has_missed) send_input(token);
    __syncthreads();
    if (threadIdx.x > 0) return;
    mailbox.has_missed[token] = has_missed;
    bool is_needed = has_missed;
    if (gridDim.x > 1) {
      if (has_missed) {
        fence_system();
        atomicExch(counters + 1, 1u);
      }
      is_needed = count_arrival(counters, gridDim.x - 1) == gridDim.x - 1 && atomicExch(counters + 1, 0u);
    }
    if (!is_needed) return;
    fence_system();
    *static_cast<volatile u64*>(mailbox.request) = request;
  }

 private:
  // Routes a token, and returns whether this lane has posted a miss.
  __forceinline__ bool post(int token) const {
    bool has_missed = false;
    router.template choose<true>(token, Router::TOP_K, false, [&](int rank, int expert, float weight) {
      if (uses) atomicAdd(uses + expert, 1u);
      if (!slots.lacks(expert)) return;
      if (uses) atomicAdd(all_misses, 1u);
      mailbox.misses[token * Router::TOP_K + rank] = {u32(expert + 1), weight};
      has_missed = true;
    });
    return has_missed;
  }

  __forceinline__ void send_input(int token) const {
    static_assert(Prologue::NORM != NormOver::KBlock);
    const auto at = [&](int column) { return prologue.source.at(prologue.cursor(token, column), {}); };
    float squares = 0;
    if constexpr (Prologue::NORM == NormOver::Row) {
      for (int column = 4 * threadIdx.x; column < prologue.columns; column += 4 * THREADS)
        squares += at(column).squares;
      squares = reduce_block(squares, Plus{});
    }
    float* row = mailbox.inputs + i64(token) * prologue.columns;
    for (int column = 4 * threadIdx.x; column < prologue.columns; column += 4 * THREADS) {
      *reinterpret_cast<float4*>(row + column) =
          scaled(at(column).values * prologue.weights_at(column), prologue.row_factor(squares));
    }
  }
};

struct AddMisses {
  Mailbox mailbox;
  float* rows;
  int tokens, width;

  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    bool is_answered = false;
    for (int token = blockIdx.x; token < tokens; token += gridDim.x) {
      if (!mailbox.has_missed[token]) continue;
      if (!is_answered) {
        if (threadIdx.x == 0) wait_for_zero(mailbox.request);
        __syncthreads();
        is_answered = true;
      }
      add(mailbox.sums + i64(token) * width, rows + i64(token) * width);
    }
  }

 private:
  // Each load crosses the bus, so a batch of them is in flight at once.
  __forceinline__ void add(const volatile float* from, float* to) const {
    constexpr int BATCH = 12;
    for (int first = threadIdx.x; first < width; first += BATCH * THREADS) {
      float sums[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) sums[i] = first + i * THREADS < width ? from[first + i * THREADS] : 0;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) add_if(first + i * THREADS < width, to + first + i * THREADS, sums[i]);
    }
  }
};

// Copies words between the device and pinned memory. Unlike a memcpy, it does not queue behind the experts' uploads.
struct MoveWords {
  u32* from;
  u32* to;
  int count;
  int clears;  // whether `from` is left at zero

  void run() const {
    pdl_wait();
    const int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= count) return;
    to[index] = static_cast<volatile u32*>(from)[index];
    if (clears) from[index] = 0;
  }
};
