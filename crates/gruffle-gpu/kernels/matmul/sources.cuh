// The sources of a prologue, which make a matmul's input from rows of f32 as it is read.
//
// A source has these members:
//   factors(start, columns, threads)  Returns what it needs of the whole row at `start`. The first threads.COUNT threads must
//                                     call it, and threads.sum adds up over them.
//   at(cursor, factors)               Returns four columns, which are zeros past the row's end.
//   keep(cursor, values)              Stores those columns, if a later kernel reads them too.
#pragma once

#include "common/activation.cuh"
#include "common/reduce.cuh"

inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
inline float4 scaled(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
inline float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// The position of four columns in a row.
struct Cursor {
  i64 row_start;
  int column;
  bool exists;  // false past the row's end

  // This avoids __ldg, because the assembler would move such a load past the PDL wait.
  float4 in_weights(const float* weights) const {
    return exists ? *reinterpret_cast<const float4*>(weights + column) : float4{};
  }

  float4 in_rows(const float* rows) const { return in_weights(rows + row_start); }
};

// Four columns of a source, with their part of the sum of squares that a norm divides by.
struct SourceVector {
  float4 values;
  float squares;
};

// The members of a source that needs no pass over the row, and that nothing else reads.
struct ElementwiseSource {
  struct Factors {};

  static Factors factors(i64, int, const auto&) { return {}; }
  static void keep(Cursor, float4) {}
};

struct PlainRows : ElementwiseSource {
  const float* x;

  static constexpr int LOADS = 1;  // the vectors that `at` loads

  SourceVector at(Cursor cursor, Factors) const {
    const float4 values = cursor.in_rows(x);
    return {values, dot(values, values)};
  }
};

// A GLU that no epilogue could take. A norm applies to `up` alone, as in the gated norm after a scan.
template <class Activation>
struct GatedRows : ElementwiseSource {
  const float* gate;
  const float* up;

  static constexpr int LOADS = 2;

  SourceVector at(Cursor cursor, Factors) const {
    const float4 g = cursor.in_rows(gate), u = cursor.in_rows(up);
    return {{gated<Activation>(g.x, u.x), gated<Activation>(g.y, u.y), gated<Activation>(g.z, u.z),
             gated<Activation>(g.w, u.w)},
            dot(u, u)};
  }
};

// A post-norm residual update: (residual + norm(update)) * scale. With two branches, the update is the sum of
// their norms.
template <int BRANCHES>
struct ResidualRows {
  const float* residual;
  const float* branches[2];
  const float* branch_weights[2];  // the weights of the two branches' norms
  const float* weights;            // the weights of the update's norm
  float* out;                      // null if another GEMV of the same launch stores the result
  float epsilon, scale;

  static constexpr int LOADS = BRANCHES == 1 ? 3 : 6;

  // What each branch is multiplied by, besides the weights.
  struct Factors {
    float of_branch[BRANCHES];
  };

  // The update's sum of squares expands into sums over the branches, so one pass serves all three norms.
  __forceinline__ Factors factors(i64 start, int columns, const auto& threads) const {
    constexpr int BATCH = BRANCHES == 1 ? 3 : 2;
    Sums<BRANCHES == 1 ? 1 : 5> sums = {};
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < columns; first += BATCH * 4 * threads.COUNT) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int column = first + i * 4 * threads.COUNT;
        const Cursor cursor = {start, column, column < columns};
        const float4 a = cursor.in_rows(branches[0]);
        if constexpr (BRANCHES == 1) {
          sums.at[0] += dot(a, a);
        } else {
          const float4 b = cursor.in_rows(branches[1]);
          const float4 u = a * cursor.in_weights(branch_weights[0]),
                       v = b * cursor.in_weights(branch_weights[1]);
          sums = sums + Sums<5>{dot(a, a), dot(b, b), dot(u, u), dot(u, v), dot(v, v)};
        }
      }
    }
    sums = threads.sum(sums);
    const auto inv_rms = [&](float squares) { return rsqrtf(squares * fast_reciprocal(columns) + epsilon); };
    const float first = inv_rms(sums.at[0]);
    if constexpr (BRANCHES == 1) {
      return {first};
    } else {
      const float second = inv_rms(sums.at[1]);
      const float squares =
          first * (first * sums.at[2] + 2 * second * sums.at[3]) + second * second * sums.at[4];
      const float outer = inv_rms(fabsf(squares));
      return {first * outer, second * outer};
    }
  }

  SourceVector at(Cursor cursor, Factors factors) const {
    float4 update = scaled(cursor.in_rows(branches[0]), factors.of_branch[0]);
    if constexpr (BRANCHES == 2) {
      const float4 second = scaled(cursor.in_rows(branches[1]), factors.of_branch[1]);
      update =
          plus(update * cursor.in_weights(branch_weights[0]), second * cursor.in_weights(branch_weights[1]));
    }
    const float4 values = scaled(plus(cursor.in_rows(residual), update * cursor.in_weights(weights)), scale);
    return {values, dot(values, values)};
  }

  void keep(Cursor cursor, float4 values) const {
    if (out && cursor.exists) *reinterpret_cast<float4*>(out + cursor.row_start + cursor.column) = values;
  }
};
