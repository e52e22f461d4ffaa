// The selectors with which a GEMV runs a mixture of experts for a few tokens: see matmul/gemv.cuh.
//
// Each block routes its token for itself, so a mixture takes two kernels after its router's GEMV. The first lets
// the second start only after its own PDL wait. The logits are then complete, so the second kernel can route and
// fetch its experts while the first still runs.
#pragma once

#include "matmul/gemv.cuh"
#include "moe/addends.cuh"
#include "moe/route.cuh"
#include "platform/store.cuh"

// A problem is one assignment, and meets its expert alone.
template <class Router>
struct ExpertSelector {
  GemvGrid grid;
  Router router;
  int expert_strips;  // the strips from one expert to the next
  int shares_x;       // whether a token's assignments all have the same input row

  static constexpr int SEGMENTS = 1;
  static constexpr bool IS_ROUTED = true;

  int x_row(int problem, int) const { return shares_x ? problem / Router::TOP_K : problem; }

  // The next kernel may read the logits at once, so only the router lets it start, after the PDL wait.
  static void start() {}

  __forceinline__ void select(int problem, GemvSegment* segments) const {
    const int own = problem % Router::TOP_K;
    router.template choose<false>(problem / Router::TOP_K, own + 1, true, [&](int rank, int expert, float) {
      if (rank == own) *segments = {expert * expert_strips, 1};
    });
  }
};

// A problem is one token. Its experts lie end to end along K, so the split-K reduction combines them.
template <class Router>
struct CombineSelector {
  GemvGrid grid;
  Router router;
  int expert_strips;
  int is_settled;  // whether an ExpertSelector's kernel has already waited for the router

  static constexpr int SEGMENTS = Router::TOP_K;
  static constexpr bool IS_ROUTED = true;

  static int x_row(int problem, int segment) { return problem * SEGMENTS + segment; }
  static void start() { pdl_launch_dependents(); }

  __forceinline__ void select(int problem, GemvSegment* segments) const {
    router.template choose<true>(problem, SEGMENTS, !is_settled, [&](int rank, int expert, float weight) {
      segments[rank] = {expert * expert_strips, weight};
    });
  }
};

// The epilogue of a GEMV with a CombineSelector.
struct ToCombined {
  float* rows;
  i64 width;
  Addends addends;

  auto for_gemv(int row, int token) const {
    const auto added = [&](int column) { return addends.at(token, min(column, int(width) - 1), width); };
    const float2 others = {added(row), added(row + 1)};
    return [=, this](float2 acc) {
      store_if(row < width, rows + token * width + row, others.x + acc.x);
      store_if(row + 1 < width, rows + token * width + row + 1, others.y + acc.y);
    };
  }
};
