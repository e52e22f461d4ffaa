// The input of a GEMM or GEMV: a source of matmul/sources.cuh, with an optional fused RMS norm.
//
// The norm's weights are applied on the way in. The division of a whole row's norm is deferred until after the
// dot products, so that nothing waits for the sum of squares.
#pragma once

#include "arch/fragment.cuh"
#include "arch/sync.cuh"
#include "matmul/sources.cuh"

inline float absmax(float4 x) { return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))); }

// Maps each input row to the tokens of a GEMM that it becomes: for a grouped GEMM, its assignments' sorted rows.
// Only a row's scales go straight to those tokens. Its values are gathered later.
struct RowScatter {
  const int2* places;  // from moe/sort.cuh; null if each row is its own token
  const int* expert_rows;
  int* sorted_rows;  // gets each assignment's sorted row
  int* sources;      // gets each sorted row's input row
  i64 copies;        // the tokens of each row

  // Starts to look up a row's tokens, spread over so many threads. Returns the function that calls `use(token)` for each.
  auto begin(int row, int thread, int threads) const {
    const int first = row * int(copies);
    return [=, this, own = places && thread < copies ? places[first + thread] : int2{}](auto use) {
#pragma unroll 1
      for (int i = thread; i < int(copies); i += threads) {
        int token = row;
        if (places) {
          const int2 place = i == thread ? own : places[first + i];
          sorted_rows[first + i] = token = expert_rows[place.x] + place.y;
          sources[token] = row;
        }
        use(token);
      }
    };
  }
};

// The threads that read a row, where those are the whole block.
struct RowThreads {
  static constexpr int COUNT = THREADS;

  static auto sum(auto value) { return reduce_block(value, Plus{}); }
};

// The columns over which a norm takes its mean.
enum class NormOver { Nothing, Row, KBlock };

template <NormOver OVER, class ItsSource>
struct Prologue {
  using Source = ItsSource;
  using Factors = typename Source::Factors;
  static constexpr NormOver NORM = OVER;

  Source source;
  const float* norm_weights;
  int columns;      // a multiple of 4
  float inv_count;  // one over the number of columns in the norm's mean
  float epsilon;
  float scale;  // multiplies the norm's result

  Cursor cursor(i64 row, int column) const { return {row * columns, column, column < columns}; }

  __forceinline__ Factors factors(i64 row, const auto& threads) const {
    return source.factors(row * columns, columns, threads);
  }

  // Loads four norm weights. They do not depend on the kernel before, so this may precede the PDL wait.
  float4 weights_at(int column) const {
    return NORM == NormOver::Nothing ? float4{1, 1, 1, 1} : cursor(0, column).in_weights(norm_weights);
  }

  float norm_factor(float squares) const { return scale * rsqrtf(squares * inv_count + epsilon); }

  // Returns the factor that the dot products of a row still lack.
  float row_factor(float squares) const { return NORM == NormOver::Row ? norm_factor(squares) : 1.0f; }

  // Multiplies N vectors of norm weights by the source at `cursor_of(i)`, and returns this lane's part of the
  // row's sum of squares. Each crew must cover one K block with each vector.
  template <int N>
  __forceinline__ float read(float4 (&y)[N], auto cursor_of, Factors factors, bool keeps) const {
    SourceVector x[N];
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = source.at(cursor_of(i), factors);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (keeps) source.keep(cursor_of(i), x[i].values);
      y[i] = y[i] * x[i].values;
      squares += x[i].squares;
      if (NORM == NormOver::KBlock)
        y[i] = scaled(y[i], norm_factor(reduce_lanes<CREW>(x[i].squares, Plus{})));
    }
    return squares;
  }
};

// Stores a source by itself, where no GEMV follows to do so. It has a block for each row.
template <class Source>
struct StoreSource {
  Source source;
  i64 columns;

  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    const i64 start = blockIdx.x * columns;
    const auto factors = source.factors(start, columns, RowThreads{});
    // The compiler moves no load across a store, so each round loads for two stores.
#pragma unroll 1
    for (int column = 4 * threadIdx.x; column < columns; column += 8 * THREADS) {
      const Cursor first = {start, column, true},
                   second = {start, column + 4 * THREADS, column + 4 * THREADS < columns};
      const float4 values[] = {source.at(first, factors).values, source.at(second, factors).values};
      source.keep(first, values[0]);
      source.keep(second, values[1]);
    }
  }
};
