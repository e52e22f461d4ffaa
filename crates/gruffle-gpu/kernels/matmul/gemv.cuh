// What the GEMVs of all tiers share: their grid, the choice of their weights, and their split-K reduction.
//
// A launch is a batched GEMV. Each of its problems is one input row, of a token or of its assignment to an expert,
// and has blocks of its own. Problems with the same weights read them at the same time, so all but one hit in L2.
// A packed GEMV has several tokens in each problem instead, which share the weights' loads and dequantizing.
//
// A selector says which weights a problem meets. Its rows may consist of several segments along K, each from
// another expert, whose dot products are added up by their routing weights. A selector has these members:
//   grid                       The GemvGrid.
//   SEGMENTS                   The segments in a row.
//   TOKENS                     The tokens in a problem. If they are several, a row has one segment.
//   expert_strips              The strips from one expert to the next.
//   x_row(problem, index)      The input row of a segment, or of a token.
//   place(problem, strip)      Returns the GemvPlace of one of the problem's strips.
//   IS_ROUTED                  Whether the weights depend on a router. If so, one warp must call
//   select(work, experts)      before any weights are read.
//   start()                    Lets the next kernel start (PDL), unless `select` is to do that.
#pragma once

#include "matmul/prologue.cuh"
#include "weights/matrix.cuh"

// A block's share of one problem.
struct GemvWork {
  int problem;
  int first_strip, end_strip;
  bool leads;  // true for just one block of the problem
};

// Blocks go round-robin to the problems. With PDL there is one for every SM, even if it gets no strips: see
// src/launch/residency.rs.
struct GemvGrid {
  i64 blocks;  // the blocks that share the strips, which come first
  int problems, strips;

  bool is_spare(u32 block) const { return block >= u32(blocks); }

  GemvWork work(u32 block) const {
    const u32 problem = block % problems, share = block / problems;
    const u32 shares = (u32(blocks) - problem + problems - 1) / problems;
    const u32 each = strips / shares, extra = strips % shares;
    const int first = share * each + min(share, extra);
    return {int(problem), first, int(first + each + (share < extra)), share == 0};
  }
};

// One of the matrices that a problem meets.
struct GemvExpert {
  u16 index;  // its place among the resident matrix's scales and biases
  u16 slot;   // its place among the slabs, which differs in a cache of experts
  float weight;
};

// Where one of a problem's strips comes from, and where its results go.
struct GemvPlace {
  int expert;  // the index of its first segment's GemvExpert
  int strip;   // its index in that expert, and in the output row
  int output_row;
};

struct DenseSelector {
  GemvGrid grid;

  static constexpr int SEGMENTS = 1, TOKENS = 1, expert_strips = 0;
  static constexpr bool IS_ROUTED = false;

  static int x_row(int problem, int) { return problem; }
  static GemvPlace place(int problem, int strip) { return {0, strip, problem}; }
  static void start() { pdl_launch_dependents(); }
};

struct PackedSelector {
  GemvGrid grid;
  i64 tokens;

  static constexpr int SEGMENTS = 1, TOKENS = GEMV_PACKED_TOKENS, expert_strips = 0;
  static constexpr bool IS_ROUTED = false;

  // Past the last token, that one stands in.
  int x_row(int problem, int token) const { return min(problem * TOKENS + token, int(tokens) - 1); }
  static GemvPlace place(int problem, int strip) { return {0, strip, problem * TOKENS}; }
  static void start() { pdl_launch_dependents(); }
};

// The start of a GEMV's shared memory.
template <int PARTIALS>
struct GemvShared {
  float2 partials[PARTIALS];  // [split] [pair of rows in a round] [token]
  GemvExpert experts[GEMV_MAX_WARPS];

  static GemvShared& get() { return *reinterpret_cast<GemvShared*>(shared_memory()); }
};

// A block takes its strips in rounds. Warps leave partial sums in shared memory, and after a barrier one thread
// for each segment or token of each pair of rows adds them up, in a fixed order.
template <class Selector, int PARTIALS, int MAX_SPLITS, int GEMV_THREADS>
struct GemvRound {
  using Shared = GemvShared<PARTIALS>;
  static constexpr int SEGMENTS = Selector::SEGMENTS, TOKENS = Selector::TOKENS;
  static constexpr int SEGMENT_LANES = power_of_two_from(SEGMENTS);
  static constexpr int STRIPS = least(
      GEMV_ROUND_STRIPS, least(PARTIALS / MAX_SPLITS, GEMV_THREADS / SEGMENT_LANES) / (CORE_MATRIX * TOKENS));
  static_assert(STRIPS >= 1 && SEGMENTS <= GEMV_MAX_WARPS);

  static GemvExpert expert(GemvPlace place, int segment) {
    return Selector::IS_ROUTED ? Shared::get().experts[place.expert + segment] : GemvExpert{0, 0, 1};
  }

  // The strip at which a segment's slabs start.
  static int first_strip(const Selector& selector, GemvPlace place, int segment) {
    return expert(place, segment).slot * int(selector.expert_strips);
  }

  static float2& partial(int split, int pair, int token = 0) {
    return Shared::get().partials[(split * STRIPS * CORE_MATRIX + pair) * TOKENS + token];
  }

  // Starts the loads of a round's epilogue, so that they overlap with the round. Returns the function that ends
  // the round, given each segment's number of splits and a function that gives a token's norm factor.
  static __forceinline__ auto begin(const Matrix& matrix, const Selector& selector, const auto& epilogue,
                                    int problem, int round_start, int strips) {
    const int pair = threadIdx.x / (SEGMENT_LANES * TOKENS), index = threadIdx.x % SEGMENT_LANES;
    const int token = threadIdx.x % TOKENS;
    bool is_active = pair < strips * CORE_MATRIX && index < SEGMENTS;
    GemvPlace place = selector.place(problem, round_start + (is_active ? pair / CORE_MATRIX : 0));
    if constexpr (TOKENS > 1) {
      is_active &= place.output_row + token < selector.tokens;
      place.output_row = selector.x_row(problem, token);
    }
    const int row = place.strip * STRIP + pair % CORE_MATRIX * 2;
    const GemvExpert own = expert(place, is_active ? index : 0);
    const int resident_row = own.index * int(selector.expert_strips) * STRIP + row;
    const float2 scales = matrix.scales(resident_row), biases = matrix.biases(resident_row);
    const auto store = epilogue.for_gemv(row, place.output_row);
    return [=](int splits, auto row_factor) {
      float2 acc = {};
      if (is_active) {
#pragma unroll
        for (int split = 0; split < MAX_SPLITS / SEGMENTS; ++split) {
          if (split >= splits) break;
          const float2 sum = partial(index * splits + split, pair, token);
          acc = {acc.x + sum.x, acc.y + sum.y};
        }
        const float factor = row_factor(token);
        acc = {(acc.x * scales.x * factor + biases.x) * own.weight,
               (acc.y * scales.y * factor + biases.y) * own.weight};
      }
      acc = {reduce_lanes<SEGMENT_LANES>(acc.x, Plus{}), reduce_lanes<SEGMENT_LANES>(acc.y, Plus{})};
      if (is_active && index == 0) store(acc);
    };
  }
};

// Horizontal fusion: two independent GEMVs in one launch, each with blocks of its own.
template <class First, class Second>
struct SideBySide {
  First first;
  Second second;
  i64 first_blocks;

  void run() const {
    if (blockIdx.x < first_blocks) {
      first.run(blockIdx.x);
    } else {
      second.run(blockIdx.x - first_blocks);
    }
  }
};
