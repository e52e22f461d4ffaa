// What becomes of a projection's sums. A thread always holds an even row and the next.
//
// An epilogue has two ways in, each of which does the work that depends on the rows alone, and returns a
// function for the rest:
//   for_one(row)          for the only token of a step. The function takes the two sums.
//   for_many(row, token)  for a whole crew, from the lane's first token on. It takes each Patch in turn.
#pragma once

#include "activation.cuh"
#include "attention/cache.cuh"
#include "platform/store.cuh"
#include "rotation.cuh"

// A lane's part of 16 rows by 8 tokens: its two rows, for an even token and the next.
struct Patch {
  float2 sums[2];  // by token, without the tokens' scales
  float scales[2];
  float shrinks[2];  // if the epilogue has an array of this name
  int offset;        // of the even token from the lane's first
  int remaining;  // tokens of the step from the lane's first on; those up to TOKEN_PADDING may be written too

  bool exists(int i) const { return offset + i < remaining; }
  float2 scaled(int i) const { return {sums[i].x * scales[i], sums[i].y * scales[i]}; }
};

// Hands a crew's sums for one strip, from the tile's first token on, to an epilogue.
template <int TOKENS>
__forceinline__ void finish_strip(const auto& epilogue, const float* sums, float2 row_scales,
                                  const float* token_scales, int row, int first_token, int tokens) {
  // A batch's scales are loaded before its first store, which the compiler would not move them across.
  constexpr int BATCH = least(TOKENS, 128) / CORE;
  const int token = first_token + 2 * quad_lane();
  auto store = epilogue.for_many(row, token);
  float2 scales[BATCH], shrinks[BATCH] = {};
#pragma unroll
  for (int group = 0; group < TOKENS / CORE; ++group) {
    if (group * CORE % TOKEN_PADDING == 0 && first_token + group * CORE >= tokens) break;
#pragma unroll
    for (int i = 0; i < BATCH && group % BATCH == 0; ++i) {
      const auto own = [&](const float* of_tokens) {
        return reinterpret_cast<const float2*>(of_tokens + token)[(group + i) * CORE / 2];
      };
      scales[i] = own(token_scales);
      if constexpr (requires { epilogue.shrinks; }) shrinks[i] = own(epilogue.shrinks);
    }
    const float* s = sums + 4 * group;
    store(Patch{
        .sums = {{s[0] * row_scales.x, s[2] * row_scales.y}, {s[1] * row_scales.x, s[3] * row_scales.y}},
        .scales = {scales[group % BATCH].x, scales[group % BATCH].y},
        .shrinks = {shrinks[group % BATCH].x, shrinks[group % BATCH].y},
        .offset = group * CORE,
        .remaining = tokens - token});
  }
}

// Writes rows of f32, or adds to them. Each element has one writer, so the order of adding is fixed.
template <bool ADD, bool EVEN_WIDTH>
struct ToRows {
  float* rows;
  i64 width;

  auto for_one(int row) const {
    return [=, *this](float2 sums) { put(rows + row, row, sums, true); };
  }

  auto for_many(int row, int token) const {
    return [=, *this, even = rows + token * width + row](const Patch& patch) mutable {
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

// The results of several matrices with one input, each as rows of its own.
template <int PARTS, bool EVEN_WIDTHS>
struct ToParts {
  using Part = ToRows<false, EVEN_WIDTHS>;

  Part parts[PARTS];
  int starts[PARTS];  // rows, in order

  auto for_one(int row) const {
    const auto [part, start] = find(row);
    return part.for_one(row - start);
  }

  auto for_many(int row, int token) const {
    const auto [part, start] = find(row);
    return part.for_many(row - start, token);
  }

 private:
  struct Found {
    Part part;
    int start;
  };

  Found find(int row) const {
    Found found = {parts[0], 0};
#pragma unroll
    for (int i = 1; i < PARTS; ++i) {
      if (row >= starts[i]) found = {parts[i], starts[i]};
    }
    return found;
  }
};

// A gated linear unit, as rows of f32. Rows 2p and 2p + 1 are the gate and the up of column p.
template <class Activation>
struct ToGatedRows {
  float* rows;
  i64 width;

  auto for_one(int row) const {
    return [=, this](float2 sums) {
      store_if(row / 2 < width, rows + row / 2, gated<Activation>(sums.x, sums.y));
    };
  }

  auto for_many(int row, int token) const {
    return [=, this, even = rows + token * width + row / 2](const Patch& patch) mutable {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 sums = patch.scaled(i);
        store_if(patch.exists(i) && row / 2 < int(width), even + i * width,
                 gated<Activation>(sums.x, sums.y));
      }
      even += CORE * width;
    };
  }
};

// Turns queries and keys by their positions, and stores them and the values for attention, as f16.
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
    return {heads.column<CacheOf<HEAD>>(part, head, element - 2 * pairs_back),
            rope.rotation(part == VALUE ? HEAD : element / 2), head < heads.count(part)};
  }
};
