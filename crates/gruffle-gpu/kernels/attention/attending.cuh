// A crew's 16 rows of a task, as they take in keys and values from shared memory. Codes become numbers in
// registers.
#pragma once

#include "attention/softmax.cuh"
#include "attention/task.cuh"
#include "tier.cuh"

template <class Cache>
class Attending {
 public:
  static constexpr int HEAD = Cache::HEAD, SLICES = Cache::SLICES;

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

  // Takes in the Parts of so many keys.
  template <int KEYS>
  __forceinline__ void take(const u8* parts, int first_key) {
    float scores[KEYS / 2] = {};
    score<KEYS>(scores, parts);
    if (first_key + KEYS - 1 > positions_[0] || positions_[1] - first_key >= window_) {
      softmax.mask(scores, first_key, positions_, window_);
    }
    Fragment weights[KEYS / MMA_DEPTH];
    softmax.weigh(scores, scale_, weights);
    const u8* values = parts + Parts<Cache, KEYS>::offset(SLICES);
#pragma unroll
    for (int step = 0; step < KEYS / MMA_DEPTH; ++step)
      add_values(Left(weights[step]), values + step * Cache::bytes(VALUE, MMA_DEPTH));
  }

 private:
  static constexpr int SLICE_STEPS = HEAD / MMA_DEPTH, STEPS = SLICES * SLICE_STEPS;
  // Otherwise their registers are needed for copies and for gathered operands.
  static constexpr bool KEEPS_QUERIES = TIER >= MMA ? SLICES == 1 : TIER == MMA_TURING && HEAD <= 128;

  template <int KEYS>
  __forceinline__ void score(float* scores, const u8* parts) const {
    constexpr int EIGHT_ROWS = Cache::bytes(KEY, CORE), UNROLLED = TIER == DP4A ? 1 : SLICES > 1 ? 4 : STEPS;
#pragma unroll UNROLLED
    for (int step = 0; step < STEPS; ++step) {
      const u8* keys = parts + Parts<Cache, KEYS>::offset(step / SLICE_STEPS);
      const Left queries(KEEPS_QUERIES ? queries_[step] : load_queries(step));
#pragma unroll
      for (int eight = 0; eight < KEYS / CORE; ++eight) {
        if constexpr (Cache::has_codes(KEY)) {
          const u8* block = keys + step % SLICE_STEPS / 2 * sizeof(CodeBlock) + eight * EIGHT_ROWS;
          const CodedRight<CoreRows::ALONG> both(block, CORE_BYTES, block + CodeBlock::SCALES);
          multiply(scores + 4 * eight, queries, both[step % 2]);
        } else {
          const u8* cores = keys + step % SLICE_STEPS * 2 * CORE_BYTES + eight * EIGHT_ROWS;
          multiply(scores + 4 * eight, queries, Right::load(cores, CORE_BYTES));
        }
      }
    }
  }

  // Of 16 keys.
  __forceinline__ void add_values(const Left& weights, const u8* values) {
    constexpr int EIGHT_ROWS = Cache::bytes(VALUE, CORE);
    if constexpr (Cache::has_codes(VALUE)) {
#pragma unroll
      for (int cells = 0; cells < HEAD / CORE / 2; ++cells) {
        const u8* block = values + cells / 2 * sizeof(CodeBlock);
        const CodedRight<CoreRows::ACROSS> both(block + cells % 2 * CORE_BYTES, EIGHT_ROWS,
                                                block + CodeBlock::SCALES);
        float* sums = softmax.sums + 4 * (cells / 2 * 4 + cells % 2);
        multiply(sums, weights, both[0]), multiply(sums + 8, weights, both[1]);
      }
    } else {
#pragma unroll
      for (int core = 0; core < HEAD / CORE; ++core) {
        const u8* first = values + core * CORE_BYTES;
        multiply(softmax.sums + 4 * core, weights, Right::load<CoreRows::ACROSS>(first, EIGHT_ROWS));
      }
    }
  }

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
