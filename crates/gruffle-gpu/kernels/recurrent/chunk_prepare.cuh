// The intra-chunk pass of the chunked scan: makes the Chunks of recurrent/chunk.cuh, all in parallel.
//
// Maths:  the decay mask L is a running product of decays, never a quotient or a difference of long sums. The
//         UT transform inverts I + strengths * L * K K', taken below the diagonal. Forward substitution in
//         f32 does that without L, and its result is then multiplied by L.
// Layout: rows of f32 in, a Chunk for each TokenBlock out.
// Grid:   a block for each chunk of up to 8 heads in one group. Each crew normalises 8 keys or queries, and
//         then takes a tile of Q K' and K K'. Last, a thread makes one source's row of a head's triangles.
// Limit:  memory bandwidth.
#pragma once

#include "arch/sync.cuh"
#include "common/reduce.cuh"
#include "recurrent/chunk.cuh"

template <class R, class Spans>
struct ChunkPrepare {
  using C = Chunks<R>;

  R recurrence;
  Spans spans;
  typename C::Chunk* chunks;

  void run() const {
    __shared__ Shared shared;
    pdl_launch_dependents();
    const int number = blockIdx.x / (R::GROUPS * BLOCKS);
    const int group = blockIdx.x / BLOCKS % R::GROUPS;
    const auto token_block = TokenBlock<TOKENS>::numbered(number, spans);
    const int local_head = threadIdx.x / TOKENS;
    const int token = threadIdx.x % TOKENS;
    const int index = blockIdx.x % BLOCKS * HEADS + local_head;
    const int head = R::head_of(group, least(index, GROUP_HEADS - 1));
    const float rate = __ldg(recurrence.rates + head);
    const float dt_bias = __ldg(recurrence.dt_biases + head);
    pdl_wait();
    if (token_block.tokens() <= 0) return;

    // A token beyond the span gets a dt, a key and a strength of zero, and so changes nothing.
    const auto load_scalar = [&](const float* rows) {
      return token < token_block.tokens() ? rows[(token_block.first_token() + token) * R::HEADS + head]
                                          : minus_infinity();
    };
    const float raw_dt = load_scalar(recurrence.dt);
    const float beta = R::RULE == DELTA ? load_scalar(recurrence.beta) : 0;
    normalise_vectors(shared, token_block, group, chunks[number].groups[group]);
    const float dt = softplus(raw_dt + dt_bias);
    HeadScalars& scalars = shared.heads[local_head];
    scalars.log_decays[token] = rate * dt;
    scalars.decays[token] = precise_exp(rate * dt);
    scalars.strengths[token] = R::RULE == DELTA ? sigmoid(beta) : dt;
    __syncthreads();
    multiply_vectors(shared);
    __syncthreads();
    if (index < GROUP_HEADS) write_source(shared, scalars, token, chunks[number].heads[head]);
  }

 private:
  static constexpr int TOKENS = C::TOKENS, HEADS = THREADS / TOKENS;
  static constexpr int GROUP_HEADS = R::HEADS / R::GROUPS, BLOCKS = ceil_div(GROUP_HEADS, HEADS);
  static constexpr int K_STEPS = C::STATE_TILES / 2;
  static_assert(THREADS / CREW == 2 * C::TOKEN_TILES);

  // One head's scalars for each token of the chunk.
  struct alignas(16) HeadScalars {
    float log_decays[TOKENS], decays[TOKENS], strengths[TOKENS];
  };

  struct Shared {
    typename C::Group vectors;                  // the normalised queries and keys
    Floats<4> products[2][TOKENS][TOKENS / 4];  // Q K' and K K', indexed by VectorKind
    float lengths[2][TOKENS];                   // the factors that the normalisation took out
    HeadScalars heads[HEADS];
  };

  // Normalises the group's keys and queries into shared memory. The group's first block also stores them.
  void normalise_vectors(Shared& shared, const TokenBlock<TOKENS>& token_block, int group,
                         typename C::Group& to) const {
    const int kind = crew_index() / C::TOKEN_TILES;
    const int token_tile = crew_index() % C::TOKEN_TILES;
    const int token = token_tile * CORE_MATRIX + fragment_row();
    const float* row = recurrence.in_group(kind == KEYS ? recurrence.keys : recurrence.queries,
                                           token_block.first_token() + token, group);
    Floats<4> vecs[K_STEPS];
    float sum_of_squares = 0;
#pragma unroll
    for (int k_step = 0; k_step < K_STEPS; ++k_step) {
      vecs[k_step] =
          Floats<4>::load<R::STATE>(row, k_step * MMA_K + 4 * quad_lane(), token < token_block.tokens());
#pragma unroll
      for (const float element : vecs[k_step].at) sum_of_squares += element * element;
    }
    sum_of_squares = reduce_lanes<4>(sum_of_squares, Plus{}) + (R::RULE == DELTA ? DELTA_EPSILON : 0x1p-120f);
    const float factor = rsqrtf(sum_of_squares) * (kind == KEYS ? 1 : C::QUERY_LENGTH);
    const float delta_length = kind == KEYS ? 1 : rsqrtf(R::STATE) / C::QUERY_LENGTH;
    const float length = R::RULE == DELTA ? delta_length : fast_reciprocal(factor);
    if (quad_lane() == 0) shared.lengths[kind][token] = length;

#pragma unroll
    for (int state_tile = 0; state_tile < C::STATE_TILES; ++state_tile) {
      const float* pair = vecs[state_tile / 2].at + state_tile % 2 * 2;
#pragma unroll
      for (int term = HIGH; term <= LOW; ++term) {
        const u32 word = term_of(Term(term), pair[0] * factor, pair[1] * factor);
        shared.vectors.core_matrices[term][kind][token_tile][state_tile][crew_lane()] = word;
        if (blockIdx.x % BLOCKS == 0)
          to.core_matrices[term][kind][token_tile][state_tile][crew_lane()] = word;
      }
    }
  }

  // Computes Q K', and for the delta rule K K', on the tensor cores.
  static void multiply_vectors(Shared& shared) {
    const int targets = crew_index() / C::TOKEN_TILES * 2;
    const int sources = crew_index() % C::TOKEN_TILES;
    if (targets >= C::TOKEN_TILES) return;
#pragma unroll
    for (int kind = QUERIES; kind <= (R::RULE == DELTA ? KEYS : QUERIES); ++kind) {
      float acc[4] = {};
#pragma unroll
      for (int k_step = 0; k_step < K_STEPS; ++k_step) {
        const auto a = [&](Term term) {
          const auto word = [&](int i) {
            return shared.vectors.core_matrices[term][kind][targets + i % 2][2 * k_step + i / 2][crew_lane()];
          };
          return FragmentA(Fragment{word(0), word(1), word(2), word(3)});
        };
        mma_terms<2, 2>(acc, {a(HIGH), a(LOW)}, shared.vectors.by_token(KEYS).from(k_step, sources));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int target = (targets + i / 2) * CORE_MATRIX + fragment_row();
        const int source = sources * CORE_MATRIX + 2 * quad_lane() + i % 2;
        shared.products[kind][target][source / 4].at[source % 4] = acc[i];
      }
    }
  }

  // Writes one source token's scalars, and its row of the head's triangles.
  static void write_source(const Shared& shared, const HeadScalars& scalars, int source,
                           typename C::Head& to) {
    float decay_mask[TOKENS];
    float decay = 0;
    float log_decay = 0;
#pragma unroll
    for (int target = 0; target < TOKENS; ++target) {
      decay_mask[target] = decay = target == source ? 1 : decay * scalars.decays[target];
      log_decay += target <= source ? scalars.log_decays[target] : 0;
    }
    to.strengths[source] = scalars.strengths[source] * shared.lengths[KEYS][source];
    to.query_scales[source] = shared.lengths[QUERIES][source];
    to.decay_from_start[source] = precise_exp(log_decay);
    to.decay_to_end[source] = decay;
    store_row(to.triangles[C::SCORES], source, [&](int target) {
      return decay_mask[target] * shared.products[QUERIES][target][source / 4].at[source % 4];
    });

    if constexpr (R::RULE == DELTA) {
      float inverse[TOKENS];
#pragma unroll
      for (int target = 0; target < TOKENS; ++target) {
        float sum = 0;
#pragma unroll
        for (int first = 0; first < target; first += 4) {
          const Floats<4> key_products = shared.products[KEYS][target][first / 4];
#pragma unroll
          for (int i = 0; i < least(4, target - first); ++i) sum += key_products.at[i] * inverse[first + i];
        }
        inverse[target] = target == source ? 1 : -scalars.strengths[target] * sum;
      }
      store_row(to.triangles[C::UT_TRANSFORM], source,
                [&](int target) { return decay_mask[target] * inverse[target]; });
    }
  }

  static __forceinline__ void store_row(typename C::Triangle& triangle, int source, auto value_at) {
#pragma unroll
    for (int index = 0; index < C::CHANGE_TERMS * C::TOKEN_TILES; ++index) {
      const int term = index % C::CHANGE_TERMS, targets = index / C::CHANGE_TERMS;
      const auto pair = [&](int i) {
        return term_of(Term(term), value_at(targets * CORE_MATRIX + i),
                       value_at(targets * CORE_MATRIX + i + 1));
      };
      triangle.rows[term][source / CORE_MATRIX][targets][source % CORE_MATRIX] = {pair(0), pair(2), pair(4),
                                                                                  pair(6)};
    }
  }
};
