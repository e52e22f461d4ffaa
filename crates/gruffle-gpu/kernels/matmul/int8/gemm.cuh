// The int8 GEMM of the tiers without wgmma: weights of any format times many tokens. With
// moe/scheduler.cuh it is a grouped GEMM.
//
// Maths:  quantized weights multiply int8 activations. Each k-step of 32 columns is one integer MMA, whose
//         results two FMAs scale and add to f32 accumulators. A further MMA multiplies the weights' offsets
//         by the activations' sums (the zero-point correction). Float weights multiply f16 activations.
// Layout: weights/slab.cuh, and matmul/int8/activations.cuh or common/f16_activations.cuh.
// Grid:   persistent blocks take tiles of ROWS x TOKENS from the scheduler. Each crew multiplies two strips
//         by all the tile's tokens. No other crew needs those weights, so they go straight to its registers,
//         and shared memory holds only activations. Both are double-buffered, a K block ahead. Two blocks
//         share an SM and drift apart, so that one scales while the other multiplies.
// Limit:  with tensor cores, the FMAs that scale the MMAs' results; without, the dp4a instructions.
#pragma once

#include "arch/sync.cuh"
#include "common/f16_activations.cuh"
#include "matmul/epilogues.cuh"
#include "matmul/int8/activations.cuh"
#include "matmul/scheduler.cuh"
#include "tier.cuh"
#include "weights/matrix.cuh"

// Applies one row's weight scales to the integer dot products of one k-step. The caller applies the
// activations' scale.
template <int GROUPS>
class WeightScales {
 public:
  // Takes the scales from the lane of the quad that holds them. A whole warp must call this.
  WeightScales(const float (&own_scales)[GROUPS], int k_step) {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      scales_[group] = shuffle<4>(own_scales[group], k_step);
      start_ -= MAGIC_FLOAT * scales_[group];
    }
  }

  // Takes each group's dot product, which must have started from MAGIC_BITS.
  float operator()(const int* dots) const {
    float scaled = start_;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
      scaled = fmaf(__int_as_float(dots[4 * group]), scales_[group], scaled);
    return scaled;
  }

 private:
  float start_ = 0;  // cancels the magic number
  float scales_[GROUPS];
};

template <int ROWS, int TOKENS, class Epilogue, class Scheduler, class... Formats>
struct Int8Gemm {
  Matrix matrix;
  F16Activations f16_activations;    // used by float formats
  Int8Activations int8_activations;  // used by quantized formats
  Scheduler scheduler;
  Epilogue epilogue;

  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    for_each_work_tile<TOKENS>(scheduler, [&](WorkTile work) {
      matrix.with_strip<Formats...>(work.stored_tile * (ROWS / STRIP),
                                    [&]<class Slab>(const u8* slabs) { multiply_tile<Slab>(work, slabs); });
    });
  }

 private:
  static constexpr int STRIPS = 2;         // strips of each crew
  static constexpr int ACCS = TOKENS / 2;  // accumulators in each lane, for each strip
  static_assert(ROWS == THREADS / CREW * STRIPS * STRIP);

  template <class Slab>
  __forceinline__ void multiply_tile(WorkTile work, const u8* slabs) const {
    constexpr int N_TILE_BYTES =
        Slab::IS_CODED ? sizeof(Int8Tile) : CORE_MATRIX * F16Activations::TOKEN_BYTES;
    constexpr int STAGE_BYTES = TOKENS / CORE_MATRIX * N_TILE_BYTES;
    static_assert(2 * STAGE_BYTES <= SHARED_BYTES);
    const F16Activations activations =
        Slab::IS_CODED
            ? F16Activations{int8_activations.bytes, int8_activations.scales, int8_activations.k_block_bytes}
            : f16_activations;
    const int first_token = work.first_token;
    const int first_strip = crew_index() * STRIPS;
    // A partial tile leaves stale bytes in the stage, which reach only the accumulators of absent tokens.
    const int stage_bytes = ceil_div(min(TOKENS, work.end_token - first_token), CORE_MATRIX) * N_TILE_BYTES;
    const u8* b_source = activations.bytes + work.first_k_block * activations.k_block_bytes +
                         i64(first_token / CORE_MATRIX) * N_TILE_BYTES;
    const i64 strip_bytes = matrix.k_blocks * Slab::BYTES;
    const u8* weights = slabs + first_strip * strip_bytes + work.first_k_block * Slab::BYTES;

    float acc[STRIPS * ACCS] = {};
    // The prefetch after the last K block loads that block's weights again, which saves a branch.
    Slab next[STRIPS];
    const auto prefetch = [&](int k_block) {
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) next[strip] = Slab(weights + strip * strip_bytes);
      return AsyncCopy<STAGE_BYTES, THREADS>(shared_memory() + k_block % 2 * STAGE_BYTES, b_source,
                                             k_block < work.k_blocks ? stage_bytes : 0);
    };
    __syncthreads();
    prefetch(0).finish();
#pragma unroll 1
    for (int k_block = 0; k_block < work.k_blocks; ++k_block) {
      using Weights = Either<Slab::IS_CODED, AsInt8<Slab>, F16Slab>;
      const Weights current[] = {Weights(next[0]), Weights(next[1])};
      const u8* stage = shared_memory() + k_block % 2 * STAGE_BYTES;
      wait_for_copies<0>();
      __syncthreads();
      if (k_block + 1 < work.k_blocks) {
        weights += Slab::BYTES;
        b_source += activations.k_block_bytes;
      }
      const auto copy = prefetch(k_block + 1);
      // Without cp.async a copy occupies registers until it finishes. The widest tile has none to spare
      // during the MMAs if a k-step has two groups, or the matrix has several formats.
      constexpr bool IS_TIGHT = sizeof...(Formats) > 1 || requires { requires Slab::GROUPS == 2; };
      constexpr bool HOLDS_COPY = HAS_CP_ASYNC || TOKENS < 64 || !IS_TIGHT;
      if (!HOLDS_COPY) copy.finish();
      if (Scheduler::IS_RAGGED && TOKENS > 32 && work.end_token - first_token <= 32) {
        multiply_k_block<least(TOKENS, 32) / CORE_MATRIX>(acc, current, stage);
      } else {
        multiply_k_block<TOKENS / CORE_MATRIX>(acc, current, stage);
      }
      if (HOLDS_COPY) copy.finish();
    }

    if (!scheduler.template reduce_split_k<THREADS / LANES>(work, warp_index(), acc)) return;
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      const int row = (first_strip + strip) * STRIP + 2 * fragment_row();
      const int resident_row = work.weight_tile * ROWS + row;
      run_epilogue<TOKENS>(epilogue, acc + strip * ACCS, matrix.scales(resident_row),
                           matrix.biases(resident_row), activations.scales, work.row_tile * ROWS + row,
                           first_token, work.end_token);
    }
  }

  // The loop over k-steps stays rolled: given more to reorder, the assembler delays the next loads and runs
  // out of registers.
  template <int N_TILES, class Slab>
  static __forceinline__ void multiply_k_block(float* acc, const AsInt8<Slab> (&weights)[STRIPS],
                                               const u8* stage) {
    const Int8Tile* x = reinterpret_cast<const Int8Tile*>(stage);
#pragma unroll 1
    for (int k_step = 0; k_step < INT8_K_STEPS; ++k_step) {
      const FragmentA a[] = {FragmentA(weights[0].fragment(k_step)), FragmentA(weights[1].fragment(k_step))};
      const WeightScales<Slab::GROUPS> weight_scales[] = {{weights[0].scales[0], k_step},
                                                          {weights[0].scales[1], k_step},
                                                          {weights[1].scales[0], k_step},
                                                          {weights[1].scales[1], k_step}};
#pragma unroll
      for (int n_tile = 0; n_tile < N_TILES; ++n_tile) {
        const FragmentB b = FragmentB::load(reinterpret_cast<const u8*>(x[n_tile].core_matrices[2 * k_step]),
                                            CORE_MATRIX_BYTES);
        const float2 x_scales = reinterpret_cast<const float2*>(x[n_tile].scales[k_step])[quad_lane()];
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) {
          int dots[4 * Slab::GROUPS];
#pragma unroll
          for (int& dot : dots) dot = MAGIC_BITS;
          if constexpr (Slab::GROUPS == 1) {
            mma(dots, a[strip], b);
          } else {
            mma(dots, a[strip], b, 0);
            mma(dots + 4, a[strip], b, 1);
          }
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            float& element = acc[strip * ACCS + 4 * n_tile + i];
            element += weight_scales[2 * strip + i / 2](dots + i) * (i % 2 ? x_scales.y : x_scales.x);
            settle(element);
          }
        }
      }
    }
    if constexpr (AsInt8<Slab>::HAS_OFFSETS) {
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip)
        add_offsets<N_TILES>(acc + strip * ACCS, weights[strip].offsets, x);
    }
  }

  // The zero-point correction. The last group's offset multiplies the sum of the whole k-step, so the first
  // group adds only the difference between the two offsets.
  template <int N_TILES, int GROUPS>
  static __forceinline__ void add_offsets(float* acc, const float (&offsets)[2][GROUPS], const Int8Tile* x) {
    const FloatFragmentA last{offsets[0][GROUPS - 1], offsets[1][GROUPS - 1]};
#pragma unroll
    for (int n_tile = 0; n_tile < N_TILES; ++n_tile) mma(acc + 4 * n_tile, last, x[n_tile].sums);
    if constexpr (GROUPS == 2) {
      const FloatFragmentA rest{offsets[0][0] - offsets[0][1], offsets[1][0] - offsets[1][1]};
#pragma unroll
      for (int n_tile = 0; n_tile < N_TILES; ++n_tile) mma(acc + 4 * n_tile, rest, x[n_tile].first_half_sums);
    }
  }

  template <int N_TILES>
  static __forceinline__ void multiply_k_block(float* acc, const F16Slab (&slabs)[STRIPS], const u8* stage) {
    // Without tensor cores, one k-step is as much code as the instruction cache holds.
    constexpr int UNROLLED = HAS_TENSOR_CORES ? F16_K_STEPS : 1;
#pragma unroll UNROLLED
    for (int k_step = 0; k_step < F16_K_STEPS; ++k_step) {
      const FragmentA a[] = {FragmentA(slabs[0].fragment(k_step)), FragmentA(slabs[1].fragment(k_step))};
#pragma unroll
      for (int n_tile = 0; n_tile < N_TILES; ++n_tile) {
        const FragmentB b = FragmentB::load(
            stage + n_tile * CORE_MATRIX * F16Activations::TOKEN_BYTES + 2 * k_step * CORE_MATRIX_BYTES,
            CORE_MATRIX_BYTES);
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) mma(acc + strip * ACCS + 4 * n_tile, a[strip], b);
      }
    }
  }
};
