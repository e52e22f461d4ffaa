// Makes the matmul's operand from rows of f32, with the norm before it.
//
// Maths:  each token is scaled by a power of two, so that its length is below 2^15. No value then overflows
//         f16, and each product with a row of weights has a bound that is known at load.
// Layout: matmul/input.cuh in, matmul/operand.cuh out.
// Split:  a block for each TOKENS tokens. A thread takes four columns from each quarter of a chunk, which
//         make its rows of two cores. A row is half a sector, so long steps take tokens in pairs, in
//         neighbouring lanes.
// Limit:  memory bandwidth for many tokens, and latency for few.
#pragma once

#include "arch/sync.cuh"
#include "matmul/input.cuh"
#include "matmul/operand.cuh"
#include "reduce.cuh"
#include "scaling.cuh"

template <int TOKENS>
struct Prepare {
  Input input;
  Operand operand;
  i64 tokens;

  void run() const {
    start_next_kernel();
    const u32 thread = threadIdx.x / TOKENS;
    const int first = thread / 8 * CHUNK + thread % 8 * 4, end = round_up(input.columns, CHUNK);
    // Most rows take one pass of the block, which stays in registers.
    Part kept = gains(first);
    wait_for_earlier_kernels();

    Sizes sizes = {};
    kept = gained(first, kept, sizes);
    for (int column = first + PASS; column < end; column += PASS) gained(column, gains(column), sizes);
    sizes = reduce_block<TOKENS>(sizes, Plus{});

    // The squares of very large or small numbers leave f32.
    const bool squares_fit = sizes.gained_squares > 0x1p-100f && is_finite(sizes.gained_squares);
    const Scaling scaling = Scaling::to_fit(squares_fit ? sqrtf(sizes.gained_squares) : sizes.gained_bound);
    if (thread == 0) operand.scales[token()] = scaling.undo * input.norm_factor(sizes.squares);
    if (first < end) store(first, kept, scaling.apply);
    for (int column = first + PASS; column < end; column += PASS) {
      store(column, gained(column, gains(column), sizes), scaling.apply);
    }
  }

 private:
  static constexpr int PASS = THREADS / TOKENS * 16;

  static int token() { return blockIdx.x * TOKENS + threadIdx.x % TOKENS; }

  struct Part {
    float4 quarters[4];
  };

  struct Sizes {
    float squares, gained_squares, gained_bound;

    Sizes operator+(Sizes b) const {
      return {squares + b.squares, gained_squares + b.gained_squares, gained_bound + b.gained_bound};
    }

    friend Sizes exchange(Sizes a, int mask) {
      return {::exchange(a.squares, mask), ::exchange(a.gained_squares, mask),
              ::exchange(a.gained_bound, mask)};
    }
  };

  Part gains(int column) const {
    Part part;
#pragma unroll
    for (int i = 0; i < 4; ++i) part.quarters[i] = input.gains_at(column + 32 * i);
    return part;
  }

  Part gained(int column, Part part, Sizes& sizes) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 x = input.values(min(token(), int(tokens) - 1), column + 32 * i);
      const float4 y = part.quarters[i] = part.quarters[i] * x;
      sizes = sizes + Sizes{squared_length(x), squared_length(y), 2 * largest_magnitude(y)};
    }
    return part;
  }

  void store(int column, const Part& part, float factor) const {
    Words<4> rows[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 y = part.quarters[i];
      rows[0].at[i] = half2::round(y.x * factor, y.y * factor).bits;
      rows[1].at[i] = half2::round(y.z * factor, y.w * factor).bits;
    }
    *operand.at<Words<4>>(token(), Operand::place_of(column)) = rows[0];
    *operand.at<Words<4>>(token(), Operand::place_of(column + 2)) = rows[1];
  }
};
