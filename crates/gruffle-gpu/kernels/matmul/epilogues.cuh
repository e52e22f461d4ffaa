// The fused epilogues of the GEMMs and GEMVs. A thread always holds the accumulators of an even row and the
// next.
//
// An epilogue has two entry points. Each does the work that depends on the rows alone, and returns a function
// that does the rest:
//   for_gemv(row, token)  Serves one token. The function takes the two rows' results.
//   for_gemm(row, token)  Serves a whole crew, from the lane's first token on. The function takes each Patch
//                         in turn.
#pragma once

#include "attention/cache.cuh"
#include "common/activation.cuh"
#include "common/rope.cuh"
#include "platform/store.cuh"

// A lane's part of one 16 x 8 MMA tile: its two rows, for an even token and the next.
struct Patch {
  float2 acc[2];        // by token; the rows' scales are applied, but not the tokens'
  float scales[2];      // the tokens' activation scales
  float inv_scales[2];  // loaded only if the epilogue has an array of this name
  float2 biases;        // the rows' biases
  int offset;           // the even token's distance from the lane's first token
  // The number of the step's tokens from the lane's first on. Padding up to TOKEN_PADDING may be written too.
  int remaining;

  bool exists(int i) const { return offset + i < remaining; }
  float2 scaled(int i) const { return {acc[i].x * scales[i] + biases.x, acc[i].y * scales[i] + biases.y}; }
};

// Runs an epilogue over a crew's accumulators for one strip, from the tile's first token on.
template <int TOKENS>
__forceinline__ void run_epilogue(const auto& epilogue, const float* acc, float2 row_scales,
                                  float2 row_biases, const float* token_scales, int row, int first_token,
                                  int tokens) {
  // A batch's scales are loaded before its first store, because the compiler moves no load across a store.
  constexpr int BATCH = (TOKENS > 128 ? TOKENS / 2 : TOKENS) / CORE_MATRIX;
  const int token = first_token + 2 * quad_lane();
  auto store = epilogue.for_gemm(row, token);
  float2 scales[BATCH], inv_scales[BATCH] = {};
#pragma unroll
  for (int n_tile = 0; n_tile < TOKENS / CORE_MATRIX; ++n_tile) {
    if (n_tile * CORE_MATRIX % TOKEN_PADDING == 0 && first_token + n_tile * CORE_MATRIX >= tokens) break;
#pragma unroll
    for (int i = 0; i < BATCH && n_tile % BATCH == 0; ++i) {
      const auto load_pair = [&](const float* by_token) {
        return reinterpret_cast<const float2*>(by_token + token)[(n_tile + i) * CORE_MATRIX / 2];
      };
      scales[i] = load_pair(token_scales);
      if constexpr (requires { epilogue.inv_scales; }) inv_scales[i] = load_pair(epilogue.inv_scales);
    }
    const float* c = acc + 4 * n_tile;
    store(
        Patch{.acc = {{c[0] * row_scales.x, c[2] * row_scales.y}, {c[1] * row_scales.x, c[3] * row_scales.y}},
              .scales = {scales[n_tile % BATCH].x, scales[n_tile % BATCH].y},
              .inv_scales = {inv_scales[n_tile % BATCH].x, inv_scales[n_tile % BATCH].y},
              .biases = row_biases,
              .offset = n_tile * CORE_MATRIX,
              .remaining = tokens - token});
  }
}

// Writes rows of f32, or with ADD adds them to the residual. Each element has one writer, so the result is
// deterministic.
template <bool ADD, bool EVEN_WIDTH>
struct ToRows {
  float* rows;
  i64 width;

  auto for_gemv(int row, int token) const {
    return [=, *this](float2 acc) { put(rows + token * width + row, row, acc, true); };
  }

  auto for_gemm(int row, int token) const {
    return [=, *this, even = rows + token * width + row](const Patch& patch) mutable {
      put(even, row, patch.scaled(0), patch.exists(0));
      put(even + width, row, patch.scaled(1), patch.exists(1));
      even += CORE_MATRIX * width;
    };
  }

 private:
  void put(float* to, int row, float2 acc, bool exists) const {
    const auto put_if = [](bool condition, auto* to, auto x) {
      ADD ? add_if(condition, to, x) : store_if(condition, to, x);
    };
    if constexpr (EVEN_WIDTH) {
      put_if(exists && row < int(width), reinterpret_cast<float2*>(to), acc);
    } else {
      put_if(exists && row < int(width), to, acc.x);
      put_if(exists && row + 1 < int(width), to + 1, acc.y);
    }
  }
};

// Applies a soft cap, and writes rows of f32.
template <bool EVEN_WIDTH>
struct ToCappedRows {
  ToRows<false, EVEN_WIDTH> rows;
  float cap;

  auto for_gemv(int row, int token) const {
    return [this, store = rows.for_gemv(row, token)](float2 acc) { store(capped(acc)); };
  }

  auto for_gemm(int row, int token) const {
    return [this, store = rows.for_gemm(row, token)](const Patch& patch) mutable {
      store({.acc = {capped(patch.scaled(0)), capped(patch.scaled(1))},
             .scales = {1, 1},
             .offset = patch.offset,
             .remaining = patch.remaining});
    };
  }

 private:
  float2 capped(float2 x) const { return {soft_cap(x.x, cap), soft_cap(x.y, cap)}; }
};

// Writes the outputs of several concatenated matrices that share an input, each to rows of its own.
template <bool EVEN_WIDTHS>
struct ToParts {
  using Part = ToRows<false, EVEN_WIDTHS>;

  Part parts[MAX_PARTS];
  int starts[MAX_PARTS];  // the first matrix row of each part, ascending

  auto for_gemv(int row, int token) const {
    const auto [part, start] = find(row);
    return part.for_gemv(row - start, token);
  }

  auto for_gemm(int row, int token) const {
    const auto [part, start] = find(row);
    return part.for_gemm(row - start, token);
  }

 private:
  struct Found {
    Part part;
    int start;
  };

  Found find(int row) const {
    Found found = {parts[0], 0};
#pragma unroll
    for (int i = 1; i < MAX_PARTS; ++i) {
      if (row >= starts[i]) found = {parts[i], starts[i]};
    }
    return found;
  }
};

// Writes a GLU's output as rows of f32. Matrix rows 2p and 2p + 1 are the gate and the up of column p.
template <class Activation>
struct ToGatedRows {
  float* rows;
  i64 width;

  auto for_gemv(int row, int token) const {
    return [=, this](float2 acc) {
      store_if(row / 2 < width, rows + token * width + row / 2, gated<Activation>(acc.x, acc.y));
    };
  }

  auto for_gemm(int row, int token) const {
    return [=, this, even = rows + token * width + row / 2](const Patch& patch) mutable {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 acc = patch.scaled(i);
        store_if(patch.exists(i) && row / 2 < int(width), even + i * width, gated<Activation>(acc.x, acc.y));
      }
      even += CORE_MATRIX * width;
    };
  }
};

// The fused QKV epilogue: it applies RoPE to queries and keys, and stores the queries and the KV cache as
// f16. Each head has HEAD rows, with the two elements of a rotary pair side by side.
template <int HEAD>
struct ToAttention {
  QkvStorage qkv;
  Rope rope;
  int key_start, value_start;  // the first matrix rows of K and of V

  auto for_gemv(int row, int token) const {
    const Target target = locate(row, 0);
    const TokenLocation location = qkv.location(token);
    const QkvStorage::Cell cell = target.column.cell(target.exists, token, location);
    const Angle angle = target.rotation.at(location.rope_position);
    return [=, this](float2 acc) {
      if (!cell.store(Words<1>{rotate_to_f16(angle, acc)})) qkv.fault() = 1;
    };
  }

  auto for_gemm(int row, int token) const {
    // Lanes of neighbouring rows exchange pairs, so that each stores four elements of one token and the
    // stores fill whole sectors.
    const int parity = fragment_row() % 2;
    const Target target = locate(row, parity);
    auto* fault = reinterpret_cast<Words<1>*>(&qkv.fault());
    return [=, this](const Patch& patch) {
      const TokenLocation even = qkv.location(token + patch.offset);
      const TokenLocation odd = qkv.location(token + patch.offset + 1);
      const u32 first = rotate_to_f16(target.rotation.at(even.rope_position), patch.scaled(0));
      const u32 second = rotate_to_f16(target.rotation.at(odd.rope_position), patch.scaled(1));
      const u32 exchanged = shuffle_xor(parity ? first : second, 4);
      const Words<2> four = {parity ? exchanged : first, parity ? second : exchanged};
      const QkvStorage::Cell cell =
          target.column.cell(target.exists, token + patch.offset + parity, parity ? odd : even);
      store_if(!cell.store(four), fault, {1});
    };
  }

 private:
  struct Target {
    QkvStorage::Column<HEAD> column;
    Rotation rotation;
    bool exists;
  };

  static u32 rotate_to_f16(Angle angle, float2 pair) {
    const float2 rotated = angle.rotate(pair);
    return half2::round(rotated.x, rotated.y).bits;
  }

  // Finds where a matrix row goes. The column lies `pairs_back` pairs before the row's own.
  Target locate(int row, int pairs_back) const {
    const Qkv part = row < key_start ? QUERY : row < value_start ? KEY : VALUE;
    const u32 in_part = row - (part == QUERY ? 0 : part == KEY ? key_start : value_start);
    const int head = in_part / HEAD, element = in_part % HEAD;
    return {qkv.column<KvLayout<HEAD>>(part, head, element - 2 * pairs_back),
            rope.rotation(part == VALUE ? HEAD : element / 2), head < qkv.count(part)};
  }
};
