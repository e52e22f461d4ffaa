// The Marlin-style repack, which turns a file's rows into strips of slabs, once, at load.
//
// Maths:  each row is scaled by a power of two, so that its largest f16 is between 2^14 and 2^15. A scale of the
//         whole matrix, or of an expert, goes into the factor that undoes that.
// Layout: file rows in, already in their resident order; weights/slab.cuh out.
// Grid:   a block for each strip. Its crews take slabs in turn, in two passes: one measures the rows, and one
//         stores them.
// Limit:  the upload that feeds it.
#pragma once

#include "arch/sync.cuh"
#include "common/reduce.cuh"
#include "common/scaling.cuh"
#include "weights/slab.cuh"

// The statistics of a matrix that the host reads back. They must start as zeros.
struct WeightStats {
  u32 max_squared_norms[2];  // the f32 bits of the largest squared L2 norm of an even row, and of an odd row
  u32 bad_row_end;           // one past the last row that holds NaN or infinity
};

template <class Format>
struct Repack {
  const u8* rows;
  u8* slabs;
  float* row_scales;  // indexed by the rows of the whole matrix
  i64 is_scaled;      // whether `row_scales` starts out as what each row is to be multiplied by
  WeightStats* stats;
  u32* column_absmax;  // the f32 bits of each column's absmax, or null
  int columns;
  int first_row;

  void run() const {
    using Slab = typename Format::Slab;
    constexpr int CREWS = THREADS / CREW;
    __shared__ float bounds[CREWS][STRIP], squares[CREWS][STRIP], given[STRIP];
    pdl_wait();
    if (threadIdx.x < STRIP)
      given[threadIdx.x] = is_scaled ? row_scales[first_row + blockIdx.x * STRIP + threadIdx.x] : 1;
    const int crew = crew_index();
    const int k_blocks = ceil_div(columns, BLOCK_K);
    const int in_strip = 2 * fragment_row();
    const int row = blockIdx.x * STRIP + in_strip;
    const FileRow<Format> pair[2] = {{rows, row, columns}, {rows, row + 1, columns}};

#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float bound = 0, square = 0;
      for (int k_block = crew; k_block < k_blocks; k_block += CREWS) {
        const int column = k_block * BLOCK_K + quad_lane() * LANE_COLUMNS;
        bound = fmaxf(bound, Slab::bound(pair[r], k_block * BLOCK_K));
        for (int i = column; i < column + LANE_COLUMNS; ++i) square += pair[r].weight(i) * pair[r].weight(i);
      }
      bound = reduce_lanes<4>(bound, Max{});
      square = reduce_lanes<4>(square, Plus{});
      if (quad_lane() == 0) {
        bounds[crew][in_strip + r] = bound;
        squares[crew][in_strip + r] = square;
      }
    }
    __syncthreads();

    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float bound = 0, square = 0;
      for (int i = 0; i < CREWS; ++i) {
        bound = fmaxf(bound, bounds[i][in_strip + r]);
        square += squares[i][in_strip + r];
      }
      const Scaling scaling = Scaling::to_fit(bound);
      factors[r] = scaling.apply;
      if (crew == 0 && quad_lane() == 0) {
        row_scales[first_row + row + r] = scaling.undo * given[in_strip + r];
        square = square * given[in_strip + r] * given[in_strip + r];
        atomicMax(&stats->max_squared_norms[r], __float_as_uint(square));
        if (!is_finite(square)) atomicMax(&stats->bad_row_end, first_row + row + r + 1);
      }
    }
    for (int k_block = crew; k_block < k_blocks; k_block += CREWS) {
      u8* slab = slabs + (i64(blockIdx.x) * k_blocks + k_block) * Slab::BYTES;
      Slab::store(slab, pair, factors, k_block * BLOCK_K);
    }
    if (column_absmax) measure_columns(given);
  }

 private:
  void measure_columns(const float* given) const {
    for (int column = threadIdx.x; column < columns; column += THREADS) {
      float largest = 0;
      for (int row = 0; row < STRIP; ++row) {
        const float weight = FileRow<Format>(rows, blockIdx.x * STRIP + row, columns).weight(column);
        largest = fmaxf(largest, fabsf(weight * given[row]));
      }
      if (__float_as_uint(largest) > __ldcg(column_absmax + column))
        atomicMax(column_absmax + column, __float_as_uint(largest));
    }
  }
};
