// A crew's 16 rows of a task, as they take in keys and values from shared memory.
#pragma once

#include "attention/softmax.cuh"
#include "attention/task.cuh"
#include "tier.cuh"

template <int HEAD, int SLICES>
class Attending {
 public:
  static constexpr int EIGHT_ROWS = CORE * HEAD * sizeof(half);

  Softmax<HEAD> softmax;

  // Reads the queries.
  Attending(const Attention& attention, const Task& task, int kv_head, int first_row)
      : scale_(attention.scale), window_(attention.window) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Attention::Row row = attention.row(task, kv_head, first_row + side * CORE + core_row());
      positions_[side] = row.position;
      rows_[side] =
          reinterpret_cast<const u32*>(attention.heads.query<HEAD>(row.token, row.head / SLICES * SLICES)) +
          quad_lane();
    }
#pragma unroll
    for (int step = 0; step < STEPS && KEEPS_QUERIES; ++step) queries_[step] = load_queries(step);
  }

  // The parts are those of `Attention::locate`, one after another.
  template <int KEYS>
  __forceinline__ void take(const u8* parts, int first_key) {
    constexpr int PART_BYTES = KEYS / CORE * EIGHT_ROWS;
    const u8* values = parts + SLICES * PART_BYTES;
    float scores[KEYS / 2] = {};
    constexpr int UNROLLED = TIER == DP4A ? 1 : SLICES > 1 ? 4 : STEPS;
#pragma unroll UNROLLED
    for (int step = 0; step < STEPS; ++step) {
      const u8* keys = parts + step / SLICE_STEPS * PART_BYTES + step % SLICE_STEPS * 2 * CORE_BYTES;
      const Left queries(KEEPS_QUERIES ? queries_[step] : load_queries(step));
#pragma unroll
      for (int eight = 0; eight < KEYS / CORE; ++eight) {
        multiply(scores + 4 * eight, queries, Right::load(keys + eight * EIGHT_ROWS, CORE_BYTES));
      }
    }
    if (first_key + KEYS - 1 > positions_[0] || positions_[1] - first_key >= window_) {
      softmax.mask(scores, first_key, positions_, window_);
    }
    Fragment weights[KEYS / MMA_DEPTH];
    softmax.weigh(scores, scale_, weights);
#pragma unroll
    for (int step = 0; step < KEYS / MMA_DEPTH; ++step) {
      const Left left(weights[step]);
#pragma unroll
      for (int core = 0; core < HEAD / CORE; ++core) {
        const u8* first = values + 2 * step * EIGHT_ROWS + core * CORE_BYTES;
        multiply(softmax.sums + 4 * core, left, Right::load<CoreRows::ACROSS>(first, EIGHT_ROWS));
      }
    }
  }

 private:
  static constexpr int SLICE_STEPS = HEAD / MMA_DEPTH, STEPS = SLICES * SLICE_STEPS;
  // Otherwise their registers are needed for copies and for gathered operands.
  static constexpr bool KEEPS_QUERIES = TIER >= MMA ? SLICES == 1 : TIER == MMA_TURING && HEAD <= 128;

  Fragment load_queries(int step) const {
    return {rows_[0][8 * step], rows_[1][8 * step], rows_[0][8 * step + 4], rows_[1][8 * step + 4]};
  }

  // With room for unused queries, the compiler for RDNA puts the widest heads' sums in memory too.
  Fragment queries_[KEEPS_QUERIES ? STEPS : 1];
  const u32* rows_[2];
  int positions_[2];
  float scale_;
  int window_;
};
