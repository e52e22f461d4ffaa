// Elementwise and row-wise ops. All but Embed and SelectRows run only where no other kernel fuses them.
//
// Maths:  as the program's ops define it.
// Layout: contiguous rows of f32.
// Grid:   a block for each ELEMENTWISE_COLUMNS columns of a row; for RmsNorm, a block for each row.
// Limit:  memory bandwidth.
#pragma once

#include "arch/sync.cuh"
#include "common/activation.cuh"
#include "common/reduce.cuh"
#include "common/rope.cuh"
#include "common/step.cuh"
#include "weights/file.cuh"

// An elementwise kernel's output.
struct OutputRows {
  float* out;
  i64 width;

  // Writes `element(row, column)` to each element. All loads precede the stores, so that they overlap.
  void fill(auto element) const {
    pdl_launch_dependents();
    pdl_wait();
    constexpr int PER_THREAD = ELEMENTWISE_COLUMNS / THREADS;
    const int blocks = ceil_div(width, PER_THREAD * THREADS);
    const int row = blockIdx.x / blocks;
    const int first = blockIdx.x % blocks * PER_THREAD * THREADS + threadIdx.x;
    float values[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) values[i] = element(row, min(first + i * THREADS, int(width) - 1));
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      if (first + i * THREADS < width) out[row * width + first + i * THREADS] = values[i];
    }
  }
};

// The embedding lookup, which dequantizes a row of the table for each token.
template <class Format>
struct Embed {
  OutputRows rows;
  const u8* table;
  const int* tokens;   // for each row, a token id, or the complement of an index into `sampled`
  const u32* sampled;  // the tokens that the previous step sampled
  u32* ids;            // a copy of the ids for the sampler, which overwrites `sampled`

  void run() const {
    rows.fill([&](int row, int column) {
      const int token = __ldg(tokens + row);
      const u32 id = token < 0 ? sampled[~token] : token;
      if (column == 0) ids[row] = id;
      return FileRow<Format>(table, id, rows.width).weight(column);
    });
  }
};

// Gathers the rows of x that `indices` names.
struct SelectRows {
  OutputRows rows;
  const float* x;
  const int* indices;

  void run() const {
    rows.fill([&](int row, int column) { return x[__ldg(indices + row) * rows.width + column]; });
  }
};

// A strided slice: keeps `length` of each `period` columns, starting at the one that x points to.
struct Columns {
  OutputRows rows;
  const float* x;
  int length, period;

  void run() const {
    rows.fill([&](int row, int column) {
      return x[(row * (rows.width / length) + column / length) * period + column % length];
    });
  }
};

template <class Activation>
struct Gated {
  float operator()(float gate, float up) const { return gated<Activation>(gate, up); }
};

template <class Function>
struct Binary {
  OutputRows rows;
  const float* a;
  const float* b;

  void run() const {
    rows.fill([&](int row, int column) {
      return Function{}(a[row * rows.width + column], b[row * rows.width + column]);
    });
  }
};

struct Bias {
  const float* biases;

  float operator()(float x, int column) const { return x + __ldg(biases + column); }
};

struct Scale {
  float factor;

  float operator()(float x, int) const { return x * factor; }
};

struct SoftCap {
  float cap;

  float operator()(float x, int) const { return soft_cap(x, cap); }
};

template <class Function>
struct Unary {
  OutputRows rows;
  const float* x;
  Function function;

  void run() const {
    rows.fill([&](int row, int column) { return function(x[row * rows.width + column], column); });
  }
};

// RoPE. With NEOX, a pair's elements are `rope.pairs` apart; otherwise they are side by side.
template <bool NEOX>
struct ApplyRope {
  OutputRows rows;
  const float* x;
  const TokenLocation* locations;
  Rope rope;
  i64 head_size;

  void run() const {
    rows.fill([&](int row, int column) {
      // This code is branchless, so that the loads of a thread's elements can overlap.
      const int element = column % int(head_size);
      const bool is_rotated = element < 2 * rope.pairs;
      const bool is_second = is_rotated && (NEOX ? element >= rope.pairs : element % 2);
      const int distance = is_rotated * (NEOX ? rope.pairs : 1);
      const float* first = x + row * rows.width + column - is_second * distance;
      const Rotation rotation = rope.rotation(NEOX ? element - is_second * distance : element / 2);
      const float2 rotated = rotation.at(locations[row].rope_position).rotate({first[0], first[distance]});
      return is_second ? rotated.y : rotated.x;
    });
  }
};

struct RmsNorm {
  float* out;
  const float* x;
  const float* weights;
  int width;
  float epsilon;

  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    const i64 start = i64(blockIdx.x) * width;
    float sum_of_squares = 0;
    for (int i = threadIdx.x; i < width; i += THREADS) sum_of_squares += x[start + i] * x[start + i];
    const float inv_rms = rsqrtf(reduce_block(sum_of_squares, Plus{}) / width + epsilon);
    // The output may alias the inputs, so the compiler hoists no load above a store. This loop batches them.
    constexpr int LOAD_BATCH = 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < width; first += LOAD_BATCH * THREADS) {
      float values[LOAD_BATCH];
#pragma unroll
      for (int i = 0; i < LOAD_BATCH; ++i) {
        const int column = min(first + i * THREADS, width - 1);
        values[i] = x[start + column] * inv_rms * weights[column];
      }
#pragma unroll
      for (int i = 0; i < LOAD_BATCH; ++i) {
        if (first + i * THREADS < width) out[start + first + i * THREADS] = values[i];
      }
    }
  }
};
