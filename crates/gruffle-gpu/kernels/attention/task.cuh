// What both attention kernels are given.
//
// The query heads that share a KV head are rows of one matrix, so that the cache is read once for all of
// them: row r of a span is token r / group, head r % group.
#pragma once

#include "attention/cache.cuh"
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
  Operand operand;  // takes the results, unless its bytes are null
  float* rows_out;  // takes them otherwise
  float scale;      // of scores, for powers of two
  int group;

  struct Row {
    int token, head, position;
  };

  const Task& task(int index) const { return heads.step->at<Task>(tasks->offset)[index]; }

  int page(const Task& task, int index) const { return __ldg(heads.step->at<int>(task.page_table) + index); }

  // Rows past the task's end repeat its last.
  Row row(const Task& task, int kv_head, int index) const {
    const u32 row = task.first_row + min(index, task.rows - 1), token = row / group;
    return {task.token + int(token), kv_head * group + int(row % group), task.position + int(token)};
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
};
