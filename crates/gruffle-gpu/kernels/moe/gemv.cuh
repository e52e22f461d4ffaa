// The selectors with which a GEMV runs a mixture of experts for a few tokens: see matmul/gemv.cuh.
//
// Each block routes its token for itself, so a mixture takes two kernels after its router's GEMV. The first lets
// the second start only after its own PDL wait. The logits are then complete, so the second kernel can route and
// fetch its experts while the first still runs.
#pragma once

#include "matmul/gemv.cuh"
#include "moe/addends.cuh"
#include "moe/route.cuh"
#include "moe/slots.cuh"

// Each assignment makes a row of its own. A problem is a stack of assignments with the same input, whose experts lie
// one below another, so blocks share a token's strips evenly however many experts it has.
template <class Router>
struct ExpertSelector {
  GemvGrid grid;
  Router router;
  ExpertSlots slots;
  i64 expert_strips;
  int used_strips;  // the strips of an expert that are not padding
  int stacked;      // the assignments in a problem: one, or all of a token's

  static constexpr int SEGMENTS = 1, TOKENS = 1;
  static constexpr bool IS_ROUTED = true;

  static int x_row(int problem, int) { return problem; }

  GemvPlace place(int problem, u32 strip) const {
    const int index = strip / u32(used_strips);
    return {index, int(strip) - index * used_strips, problem * stacked + index};
  }

  // The next kernel may read the logits at once, so only the router lets it start, after the PDL wait.
  static void start() {}

  __forceinline__ void select(GemvWork work, GemvExpert* experts) const {
    const u32 first = work.problem * stacked, first_rank = first % Router::TOP_K;
    const int ranks = first_rank + place(work.problem, work.end_strip - 1).expert + 1;
    router.template choose<false>(first / Router::TOP_K, ranks, true, [&](u32 rank, int expert, float) {
      if (rank >= first_rank) experts[rank - first_rank] = {u16(expert), u16(slots.of(expert)), 1};
    });
  }
};

// A problem is one head of one token, and has that head's matrix. No router decides that, so the weights are fetched
// before the PDL wait.
struct HeadSelector {
  GemvGrid grid;
  int heads;
  int expert_strips;

  static constexpr int SEGMENTS = 1, TOKENS = 1;
  static constexpr bool IS_ROUTED = true;

  static int x_row(int problem, int) { return problem; }
  static GemvPlace place(int problem, int strip) { return {0, strip, problem}; }
  static void start() { pdl_launch_dependents(); }

  void select(GemvWork work, GemvExpert* experts) const {
    const u16 head = work.problem % heads;
    if (lane_index() == 0) experts[0] = {head, head, 1};
  }
};

// A problem is one token. Its experts lie end to end along K, so the split-K reduction combines them.
template <class Router>
struct CombineSelector {
  GemvGrid grid;
  Router router;
  ExpertSlots slots;
  int expert_strips;
  int is_settled;  // whether an ExpertSelector's kernel has already waited for the router

  static constexpr int SEGMENTS = Router::TOP_K, TOKENS = 1;
  static constexpr bool IS_ROUTED = true;

  static int x_row(int problem, int segment) { return problem * SEGMENTS + segment; }
  static GemvPlace place(int problem, int strip) { return {0, strip, problem}; }
  static void start() { pdl_launch_dependents(); }

  __forceinline__ void select(GemvWork work, GemvExpert* experts) const {
    router.template choose<true>(
        work.problem, SEGMENTS, !is_settled, [&](int rank, int expert, float weight) {
          experts[rank] = {u16(expert), u16(slots.of(expert)), slots.weight(expert, weight)};
        });
  }
};
