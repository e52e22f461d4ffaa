// The chunked form of Mamba-2 (SSD, state space duality) and of the gated delta rule (the WY representation):
// the MMA operands that take a state across a chunk of tokens.
//
// A head has one rate, so let the decay mask L[t][s] be what is left at token t of what token s wrote. With
// the state S at the chunk's start, and a row of U for the changes of each token,
//
//     U       = strengths * X                                         Mamba-2
//     U       = T (strengths * (X - decay_from_start * K S))          the delta rule
//     results = query_scales * (decay_from_start * Q S + (L * Q K') U)
//     next S  = decay_from_start[last] * S + K' (decay_to_end * U)
//
// T, the UT transform, is the inverse of I + strengths * L * K K', taken below the diagonal. No operand in a
// Chunk depends on a state, so recurrent/chunk_prepare.cuh makes all chunks in parallel.
//
// Keys and queries are normalised to a fixed length, and the factors taken out go into the strengths and the
// query scales. Each of their elements, and of S, is then the sum of two f16 terms, high and low. One term
// would not do: a query that is nearly orthogonal to the recent keys has a small result in every channel, but
// the rounding errors of a large one. The delta rule's changes cancel where keys are alike, so there U and
// the triangular matrices have two terms as well.
#pragma once

#include "recurrent/recurrence.cuh"
#include "tier.cuh"

enum Term { HIGH, LOW };

// Packs one term of two numbers: HIGH is their rounding to f16, and LOW is the error of that rounding.
inline u32 term_of(Term term, float first, float second) {
  const half2 high = half2::round(first, second);
  return term == HIGH ? high.bits : half2::round(first - high[0], second - high[1]).bits;
}

// Operand B as core matrices in shared memory. The strides are in bytes.
template <Major MAJOR>
struct TermOperand {
  const u8* first;
  int term_stride, k_stride, n_stride;

  // The part from a k-step and a tile of 8 columns on.
  TermOperand from(int k_step, int n_tile = 0) const {
    return {first + 2 * k_step * k_stride + n_tile * n_stride, term_stride, k_stride, n_stride};
  }

  FragmentB load(Term term) const { return FragmentB::load<MAJOR>(first + term * term_stride, k_stride); }
};

// acc += a * b, for operands of one or two terms, as in 3xTF32. The product of two low terms is too small to count.
template <int A_TERMS, int B_TERMS>
__forceinline__ void mma_terms(float* acc, const FragmentA (&a)[2], const auto& b) {
  const FragmentB high = b.load(HIGH);
  mma(acc, a[HIGH], high);
  if (A_TERMS > 1) mma(acc, a[LOW], high);
  if (B_TERMS > 1) mma(acc, a[HIGH], b.load(LOW));
}

enum VectorKind { QUERIES, KEYS };

template <class R>
struct Chunks {
  static constexpr int TOKENS = CHUNK_TOKENS, TOKEN_TILES = TOKENS / CORE_MATRIX;
  static constexpr int STATE_TILES = round_up(R::STATE, MMA_K) / CORE_MATRIX;
  static constexpr int CHANGE_TERMS = R::RULE == DELTA ? 2 : 1;
  // Keys have length one. Their products with queries of this length stay clear of f16's subnormals.
  static constexpr float QUERY_LENGTH = 1024;

  // A chunk's queries and keys as core matrices, with a row for each token. Of every 16 elements, lane t of a
  // quad has 4t and 4t + 1 in one core matrix and the next two in another, so that its part of a key or a
  // state is one 16-byte load.
  struct alignas(16) Group {
    u32 core_matrices[2][2][TOKEN_TILES][STATE_TILES][CREW];  // [term] [kind] [8 tokens] [8 elements] [lane]

    // Operand B with the tokens as its columns. Those of the keys follow those of the queries.
    TermOperand<Major::K_MAJOR> by_token(VectorKind kind) const {
      return {start(kind), sizeof(core_matrices[0]), CORE_MATRIX_BYTES, STATE_TILES * CORE_MATRIX_BYTES};
    }

    // Operand B with the elements as its columns.
    TermOperand<Major::MN_MAJOR> by_element(VectorKind kind) const {
      return {start(kind), sizeof(core_matrices[0]), STATE_TILES * CORE_MATRIX_BYTES, CORE_MATRIX_BYTES};
    }

    const u8* start(VectorKind kind) const { return reinterpret_cast<const u8*>(core_matrices[HIGH][kind]); }
  };

  // A causal matrix: what each target token takes from each source token up to itself. A row is one source's.
  struct Triangle {
    // [term] [8 sources] [8 targets] [source]
    Words<4> rows[CHANGE_TERMS][TOKEN_TILES][TOKEN_TILES][CORE_MATRIX];

    // Operand B with the targets as its columns.
    TermOperand<Major::MN_MAJOR> by_target() const {
      return {reinterpret_cast<const u8*>(rows), sizeof(rows[0]), TOKEN_TILES * CORE_MATRIX_BYTES,
              CORE_MATRIX_BYTES};
    }
  };

  // The indices of a head's triangles: the masked scores L * Q K', and the delta rule's T.
  enum { SCORES, UT_TRANSFORM };

  struct Head {
    Triangle triangles[R::RULE == DELTA ? 2 : 1];
    float strengths[TOKENS];  // the writing strengths, dt or sigmoid(beta), times the keys' lengths
    float query_scales[TOKENS];
    float decay_from_start[TOKENS], decay_to_end[TOKENS];
  };

  struct Chunk {
    Group groups[R::GROUPS];
    Head heads[R::HEADS];
  };
};
