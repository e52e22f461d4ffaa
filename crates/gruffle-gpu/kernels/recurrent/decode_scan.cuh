// Decode for any recurrence: one token's state update, fused with the convolutions before and the gate after.
//
// Maths:  recurrent/recurrence.cuh, in f32. Unless TAPS is zero, x, keys and queries are convolved first.
// Layout: rows of f32, recurrent/state_vector.cuh and recurrent/conv.cuh.
// Grid:   STATE_LANES lanes for each channel. Each block convolves its group's keys and queries for itself,
//         so no block waits for another. With PDL, states, filters and weights arrive before the kernel that
//         makes x has ended.
// Limit:  latency for few sequences, and memory bandwidth for many.
#pragma once

#include "recurrent/conv.cuh"
#include "recurrent/state_vector.cuh"

template <class R, class Spans, int TAPS>
struct DecodeScan {
  R recurrence;
  Spans spans;
  ConvFilters filters[3];  // the filters of the keys, the queries and x

  void run() const {
    pdl_launch_dependents();
    const BlockTile tile;
    const Span span = spans[tile.span];
    const int in_tile = threadIdx.x / STATE_LANES;
    const int channel = tile.channel(in_tile);
    const int head = channel / R::HEAD_SIZE;
    const float dt_bias = __ldg(recurrence.dt_biases + head);
    const float skip = recurrence.skip(head);
    const Vector rates = load_rates(head);
    Vector state = Vector::load(recurrence.state(span.from_slot, channel), span.from_slot != NO_SLOT);
    Windows windows;
    if constexpr (TAPS > 0) windows = load_windows(tile, span);
    pdl_wait();

    const auto scalars = recurrence.scalars(span.first_token, channel);
    const Inputs inputs = load_inputs(tile, span, windows, scalars.x);
    const float dt = softplus(scalars.raw_dt + dt_bias);
    Vector::for_each([&](int i) { state[i] *= precise_exp(dt * rates[i]); });
    float change = dt * inputs.x;
    float query_scale = 1;
    if constexpr (R::RULE == DELTA) {
      const float key_scale = inputs.key.key_scale();
      change = sigmoid(scalars.beta) * (inputs.x - state.dot(inputs.key) * key_scale) * key_scale;
      query_scale = inputs.query.query_scale();
    }
    Vector::for_each([&](int i) { state[i] += change * inputs.key[i]; });
    const float result = R::gated(state.dot(inputs.query) * query_scale + skip * inputs.x, scalars.gate);

    if (!tile.has(in_tile)) return;
    if (Vector::lane() == 0) recurrence.out[i64(span.first_token) * R::WIDTH + channel] = result;
    state.store(recurrence.state(span.to_slot, channel), span.to_slot != NO_SLOT);
  }

  static constexpr int CHANNELS = THREADS / STATE_LANES;
  using BlockTile = typename R::template BlockTile<CHANNELS>;

 private:
  using Vector = StateVector<R::STATE>;

  Vector load_rates(int head) const {
    if (R::RULE == MAMBA_1) return Vector::load(recurrence.rates + i64(head) * R::STATE);
    Vector rates;
    Vector::for_each([&, rate = __ldg(recurrence.rates + head)](int i) { rates[i] = rate; });
    return rates;
  }

  // The block convolves a key, a query and its channels of x. Each thread takes one column in each round.
  static constexpr int COLUMNS = 2 * R::STATE + CHANNELS, ROUNDS = ceil_div(COLUMNS, THREADS);

  struct Column {
    int input;  // 0 for a key, 1 for a query and 2 for x
    int width, channel;
    bool stores_state;  // true in just one of the threads that convolve this column

    Column(const BlockTile& tile, int round) {
      const int index = least(round * THREADS + threadIdx.x, COLUMNS - 1);
      const int in_tile = index - 2 * R::STATE;
      input = least(index / R::STATE, 2);
      width = in_tile < 0 ? R::GROUPS * R::STATE : R::WIDTH;
      channel = in_tile < 0 ? tile.group() * R::STATE + index % R::STATE : tile.channel(in_tile);
      stores_state =
          round * THREADS + threadIdx.x < COLUMNS && (in_tile < 0 ? tile.leads_group() : tile.has(in_tile));
    }
  };

  struct Windows {
    ConvWindow<greatest(TAPS, 1)> by_round[ROUNDS];
  };

  Windows load_windows(const BlockTile& tile, const Span& span) const {
    Windows windows;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const Column column(tile, round);
      windows.by_round[round] = ConvWindow<TAPS>(filters[column.input], column.width, column.channel, span);
    }
    return windows;
  }

  struct Inputs {
    Vector key, query;
    float x;
  };

  // Loads the token's key, query and x, through the convolution if there is one.
  Inputs load_inputs(const BlockTile& tile, const Span& span, Windows& windows, float x) const {
    const i64 token = span.first_token;
    if constexpr (TAPS == 0) {
      return {Vector::load(recurrence.in_group(recurrence.keys, token, tile.group())),
              Vector::load(recurrence.in_group(recurrence.queries, token, tile.group())), x};
    } else {
      __shared__ Floats<4> vecs[ROUNDS * THREADS / 4];
      float* convolved = vecs[0].at;
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
        const Column column(tile, round);
        const float* keys_or_queries = column.input == 0 ? recurrence.keys : recurrence.queries;
        const float* rows = column.input < 2 ? keys_or_queries : recurrence.x;
        windows.by_round[round].push(rows[token * column.width + column.channel]);
      }
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
        const Column column(tile, round);
        const auto& window = windows.by_round[round];
        convolved[round * THREADS + threadIdx.x] = activate<Silu>(window.sum());
        if (column.stores_state) window.store(filters[column.input], column.width, column.channel, span);
      }
      __syncthreads();
      return {Vector::load(convolved), Vector::load(convolved + R::STATE),
              convolved[2 * R::STATE + threadIdx.x / STATE_LANES]};
    }
  }
};
