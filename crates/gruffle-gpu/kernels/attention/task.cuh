// What the attention kernels are given.
//
// The query heads that share a KV head are rows of one matrix, so that the cache is read once for all of
// them: row r of a span is token r / group, head r % group.
#pragma once

#include "attention/cache.cuh"
#include "attention/softmax.cuh"
#include "matmul/operand.cuh"

// Some rows of a span against some of its pages. It is run once for each KV head.
struct Task {
  int token, position;  // of the span's first token
  int page_table;       // an offset into the step's description
  int first_row, rows;
  int first_page, end_page;
  int split, splits;  // among the tasks that have the same rows
  int first_partial;  // the place of split 0's results
};

struct Attention {
  Heads heads;
  const List* tasks;
  Operand operand;     // takes the results, unless its bytes are null
  float* rows_out;     // takes them otherwise
  const float* sinks;  // a score without a value for each head, or null
  float scale;         // of scores, for powers of two
  int group;
  int window;  // positions that a token sees
  int slices;  // of each head

  struct Row {
    int token, head, position;
  };

  const Task& task(int index) const { return heads.step->at<Task>(tasks->offset)[index]; }

  int page(const Task& task, int index) const { return __ldg(heads.step->at<int>(task.page_table) + index); }

  // From a position on.
  template <class Cache, int POSITIONS>
  Parts<Cache, POSITIONS> locate(const Task& task, int kv_head, u32 position) const {
    constexpr int SLICES = Cache::SLICES;
    const int index = page(task, position / PAGE_TOKENS);
    const auto source = [&](Part part, int head) {
      const half* page = heads.page<Cache>(part, index, head);
      return reinterpret_cast<const u8*>(page + Cache::halves(part, position % PAGE_TOKENS));
    };
    Parts<Cache, POSITIONS> parts;
#pragma unroll
    for (int i = 0; i < SLICES; ++i) parts.sources[i] = source(KEY, kv_head / SLICES * SLICES + i);
    parts.sources[SLICES] = source(VALUE, kv_head);
    return parts;
  }

  // Rows past the task's end repeat its last.
  Row row(const Task& task, int kv_head, int index) const {
    const u32 row = task.first_row + min(index, task.rows - 1), token = row / group;
    const int slice = kv_head & (slices - 1), head = (kv_head - slice) * group + row % group * slices + slice;
    return {task.token + int(token), head, task.position + int(token)};
  }

  // What a row's sums are multiplied by, if its weights, as powers of two under `top`, come to `total`.
  float normaliser(Row row, float top, float total) const {
    return fast_reciprocal(total + (sinks ? fast_exp2(sinks[row.head >> (slices - 1)] * LOG2_E - top) : 0));
  }

  // Stores N pairs of a head, 32 elements apart: these are neighbours in the operand. A mean of f16 values
  // needs no scale.
  template <int HEAD_SIZE, int N>
  void store(Row row, int element, const float2 (&pairs)[N]) const {
    if (element >= HEAD_SIZE) return;
    const int column = row.head * HEAD_SIZE + element;
    if (operand.bytes) {
      Words<N> words;
#pragma unroll
      for (int i = 0; i < N; ++i) words.at[i] = half2::round(pairs[i].x, pairs[i].y).bits;
      *operand.at<Words<N>>(row.token, Operand::place_of(column)) = words;
    } else {
      float* out = rows_out + i64(row.token) * heads.heads * HEAD_SIZE + column;
#pragma unroll
      for (int i = 0; i < N; ++i) *reinterpret_cast<float2*>(out + 32 * i) = pairs[i];
    }
  }

  // Stores the results of a crew's 16 rows.
  template <int HEAD_SIZE, int HEAD>
  __forceinline__ void store_rows(const Task& task, int kv_head, int first_row,
                                  const Softmax<HEAD>& softmax) const {
    constexpr int TOGETHER = HEAD_SIZE % 128 == 0 ? 4 : HEAD_SIZE % 64 == 0 ? 2 : 1;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int index = first_row + side * CORE + core_row();
      const float total = softmax.total(side);
      if (index >= task.rows) continue;
      const Row own = row(task, kv_head, index);
      const float factor = normaliser(own, softmax.tops[side], total);
#pragma unroll
      for (int core = 0; core < HEAD / CORE; ++core) {
        if (core / 4 % TOGETHER) continue;
        float2 pairs[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) {
          const float* sums = softmax.sums + 4 * (core + 4 * i) + 2 * side;
          pairs[i] = {sums[0] * factor, sums[1] * factor};
        }
        store<HEAD_SIZE>(own, core * CORE + 2 * quad_lane(), pairs);
      }
    }
  }
};
