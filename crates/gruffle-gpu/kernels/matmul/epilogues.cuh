// What becomes of a projection's sums. A thread always holds an even row and the next.
//
// An epilogue has two ways in, each of which does the work that depends on the rows alone, and returns a
// function for the rest:
//   for_one(row)          for the only token of a step. The function takes the two sums.
//   for_many(row, token)  for a whole warp, from the lane's first token on. It takes each Patch in turn.
#pragma once

#include "activation.cuh"
#include "arch/store.cuh"
#include "attention/cache.cuh"
#include "matmul/operand.cuh"
#include "rotation.cuh"

// A lane's part of 16 rows by 8 tokens: its two rows, for an even token and the next.
struct Patch {
  float2 sums[2];  // by token, without the tokens' scales
  float scales[2];
  int offset;     // of the even token from the lane's first
  int remaining;  // tokens of the step from the lane's first on; those up to TOKEN_PADDING may be written too

  bool exists(int i) const { return offset + i < remaining; }
  float2 scaled(int i) const { return {sums[i].x * scales[i], sums[i].y * scales[i]}; }
};

// Writes rows of f32, or adds to them. Each element has one writer, so the order of adding is fixed.
template <bool ADD, bool EVEN_WIDTH>
struct ToRows {
  float* rows;
  i64 width;

  auto for_one(int row) const {
    return [=, this](float2 sums) { put(rows + row, row, sums, true); };
  }

  auto for_many(int row, int token) const {
    return [=, this, even = rows + token * width + row](const Patch& patch) mutable {
      put(even, row, patch.scaled(0), patch.exists(0));
      put(even + width, row, patch.scaled(1), patch.exists(1));
      even += CORE * width;
    };
  }

 private:
  void put(float* to, int row, float2 sums, bool exists) const {
    const auto put_if = [](bool condition, auto* to, auto x) {
      ADD ? add_if(condition, to, x) : store_if(condition, to, x);
    };
    if constexpr (EVEN_WIDTH) {
      put_if(exists && row < int(width), reinterpret_cast<float2*>(to), sums);
    } else {
      put_if(exists && row < int(width), to, sums.x);
      put_if(exists && row + 1 < int(width), to + 1, sums.y);
    }
  }
};

// A gated linear unit. Rows 2p and 2p + 1 are the gate and the up of the column at place p of the next
// operand.
//
// No thread sees a whole token, so none can measure it for f16. But a product is at most the lengths of its
// gate row and its up row times the squared length of the input, and `shrink` takes that bound to the top of
// f16. Nothing can overflow, and f16 has 30 binades below it at full precision.
template <class Activation>
struct ToGlu {
  Operand operand;  // for many tokens
  float* row_out;   // for one
  i64 width;
  float shrink, grow;  // their product is one

  auto for_one(int row) const {
    const int column = Operand::column_at(row / 2);
    return [=, this](float2 sums) {
      if (column < width) row_out[column] = sums.x * Activation::share(sums.x) * sums.y;
    };
  }

  auto for_many(int row, int token) const {
    half2* first = operand.at<half2>(token / CORE * CORE, row / STRIP * CORE) + lane_index();
    return [=, this](const Patch& patch) {
      const auto product = [&](int i) {
        return patch.sums[i].x * shrink * patch.sums[i].y * Activation::share(patch.scaled(i).x);
      };
      first[patch.offset * CHUNK / 2] = transpose(half2::round(product(0), product(1)));
      const auto scale = [&](int i) { return patch.scales[i] * grow * patch.scales[i]; };
      store_if(row == 0, reinterpret_cast<float2*>(operand.scales + token) + patch.offset / 2,
               {scale(0), scale(1)});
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
    const Target target = locate(row, 0);
    const Place place = heads.place(0);
    const Heads::Cell cell = target.column.cell(target.exists, 0, place);
    const Angle angle = target.rotation.at(place.position);
    return [=, this](float2 sums) {
      if (!cell.store(Words<1>{turn(angle, sums)})) heads.fault() = 1;
    };
  }

  auto for_many(int row, int token) const {
    // Lanes of neighbouring rows trade, so that each has four elements of one token and sectors fill whole.
    const int mine = core_row() % 2;
    const Target target = locate(row, mine);
    auto* fault = reinterpret_cast<Words<1>*>(&heads.fault());
    return [=, this](const Patch& patch) {
      const Place even = heads.place(token + patch.offset), odd = heads.place(token + patch.offset + 1);
      const u32 first = turn(target.rotation.at(even.position), patch.scaled(0));
      const u32 second = turn(target.rotation.at(odd.position), patch.scaled(1));
      const u32 traded = exchange(mine ? first : second, 4);
      const Words<2> four = {mine ? traded : first, mine ? second : traded};
      const Heads::Cell cell =
          target.column.cell(target.exists, token + patch.offset + mine, mine ? odd : even);
      store_if(!cell.store(four), fault, {1});
    };
  }

 private:
  struct Target {
    Heads::Column<HEAD> column;
    Rotation rotation;
    bool exists;
  };

  static u32 turn(Angle angle, float2 pair) {
    const float2 turned = angle.turn(pair);
    return half2::round(turned.x, turned.y).bits;
  }

  // The column is so many pairs before the row's own.
  Target locate(int row, int pairs_back) const {
    const Part part = row < key_start ? QUERY : row < value_start ? KEY : VALUE;
    const u32 in_part = row - (part == QUERY ? 0 : part == KEY ? key_start : value_start);
    const int head = in_part / HEAD, element = in_part % HEAD;
    return {heads.column<HEAD>(part, head, element - 2 * pairs_back),
            rope.rotation(part == VALUE ? HEAD : element / 2), head < heads.count(part)};
  }
};
