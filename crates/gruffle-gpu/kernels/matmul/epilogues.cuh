// What becomes of a projection's sums. A thread always holds an even row and the next.
//
// An epilogue has two ways in, each of which does the work that depends on the rows alone, and returns a
// function for the rest:
//   for_one(row)   for the only token of a step. The function takes the two sums.
//   for_many(row)  for a whole warp. The function takes a Patch.
#pragma once

#include "activation.cuh"
#include "attention/cache.cuh"
#include "matmul/operand.cuh"
#include "rotation.cuh"

// A lane's part of 16 rows by 8 tokens: its two rows, for an even token and the next.
struct Patch {
  float2 sums[2];  // by token, without the tokens' scales
  float scales[2];
  int token;
  int tokens;  // in the step: later ones are padding

  bool exists(int i) const { return token + i < tokens; }
  float2 scaled(int i) const { return {sums[i].x * scales[i], sums[i].y * scales[i]}; }
};

// Writes rows of f32, or adds to them. Each element has one writer, so the order of adding is fixed.
template <bool ADD>
struct ToRows {
  float* rows;
  i64 width;

  auto for_one(int row) const {
    return [=, this](float2 sums) { put(rows, row, sums); };
  }

  auto for_many(int row) const {
    return [=, this](const Patch& patch) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (patch.exists(i)) put(rows + (patch.token + i) * width, row, patch.scaled(i));
      }
    };
  }

 private:
  void put(float* token, int row, float2 sums) const {
    const int count = width;
    if (count % 2 == 0) {
      if (row < count) put(reinterpret_cast<float2*>(token + row), sums);
    } else {
      if (row < count) put(token + row, sums.x);
      if (row + 1 < count) put(token + row + 1, sums.y);
    }
  }

  template <class T>
  static void put(T* target, T value) {
    if constexpr (ADD) {
      add_to(target, value);
    } else {
      *target = value;
    }
  }
};

// A gated linear unit. Rows 2p and 2p + 1 are the gate and the up of the column at place p of the next operand.
//
// No thread sees a whole token, so none can measure it for f16. But a product is at most the lengths of its
// gate row and its up row times the squared length of the input, and `shrink` takes that bound to the top of
// f16. Nothing can overflow, and f16 has 30 binades below it at full precision.
template <class Activation>
struct ToGlu {
  Operand operand;  // for many tokens
  float* row_out;   // for one
  int width;
  float shrink;

  auto for_one(int row) const {
    const int column = Operand::column_at(row / 2);
    return [=, this](float2 sums) {
      if (column < width) row_out[column] = sums.x * Activation::share(sums.x) * sums.y;
    };
  }

  auto for_many(int row) const {
    const int core_place = row / STRIP * CORE;
    return [=, this](const Patch& patch) {
      const auto product = [&](int i) {
        return patch.sums[i].x * shrink * patch.sums[i].y * Activation::share(patch.scaled(i).x);
      };
      const half2 core = transpose(half2::round(product(0), product(1)));
      operand.at<half2>(patch.token / CORE * CORE, core_place)[lane_index()] = core;
      if (row == 0) {
        const auto scale = [&](int i) { return __fdividef(patch.scales[i], shrink) * patch.scales[i]; };
        *reinterpret_cast<float2*>(operand.scales + patch.token) = {scale(0), scale(1)};
      }
    };
  }
};

// Turns queries and keys by their positions, and stores them and the values for attention.
// Each head has HEAD rows, with the two elements of a rotary pair side by side.
template <int HEAD>
struct ToAttention {
  Heads heads;
  Rope rope;
  int key_start, value_start;  // rows

  auto for_one(int row) const {
    const Target target = locate(row);
    const Place place = heads.place(0);
    return [=, this](float2 sums) {
      if (!target.exists) return;
      const half2 pair = heads.narrow(target.rotation(sums, place.position));
      *heads.at<HEAD, half2>(target.part, target.head, target.element, 0, place) = pair;
    };
  }

  auto for_many(int row) const {
    const Target target = locate(row);
    // Lanes of neighbouring rows trade, so that each has four elements of one token and sectors fill whole.
    const int mine = core_row() % 2, element = target.element - 2 * mine;
    return [=, this](const Patch& patch) {
      const Place places[2] = {heads.place(patch.token), heads.place(patch.token + 1)};
      u32 pairs[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 turned = target.rotation(patch.scaled(i), places[i].position);
        pairs[i] = heads.narrow(places[i].cache_row == NO_ROW ? float2{} : turned).bits;
      }
      const u32 traded = exchange(mine ? pairs[0] : pairs[1], 4);
      const Place place = mine ? places[1] : places[0];
      if (target.exists && place.cache_row != NO_ROW) {
        *heads.at<HEAD, Words<2>>(target.part, target.head, element, patch.token + mine, place) =
            mine ? Words<2>{traded, pairs[1]} : Words<2>{pairs[0], traded};
      }
    };
  }

 private:
  struct Target {
    Part part;
    int head, element;
    bool exists;
    Rotation rotation;
  };

  Target locate(int row) const {
    const Part part = row < key_start ? QUERY : row < value_start ? KEY : VALUE;
    const u32 in_part = row - (part == QUERY ? 0 : part == KEY ? key_start : value_start);
    const int head = in_part / HEAD, element = in_part % HEAD;
    return {part, head, element, head < heads.count(part), rope.rotation(part == VALUE ? HEAD : element / 2)};
  }
};
