// The MMA fragment layout of the tensor cores, which every tier uses, even one without them.
//
// A core matrix is 8 rows of 16 bytes. In shared memory the rows are contiguous, so it covers each bank once.
// In registers a crew of 32 lanes holds it: lane 4g + t has word t of row g. A warp of 64 is two crews.
//
// "tier.cuh" computes acc (16 x 8) += a * b. Lane 4g + t has columns 2t and 2t + 1 of the accumulators' row
// g, and then those of row g + 8. One MMA covers one k-step, which is two core matrices deep: 16 f16 or 32
// int8. Each tier defines:
//   FragmentA(fragment)            Operand A, of 16 rows.
//   FragmentB::load<MAJOR>(first, k_stride)
//                                  Operand B, of 8 columns, from two core matrices in shared memory.
//   Q8FragmentB<MAJOR>(first, k_stride, scales)
//                                  Two B operands, [0] and [1], from the low and the high bytes of one load.
//                                  A value is (byte - 128) times the f16 scale of its core matrix row. Core
//                                  matrices K_MAJOR share their scales, and those MN_MAJOR have theirs `k_stride`
//                                  apart.
//   mma(float* acc, a, b)          The f16 MMA.
//   mma(int* acc, a, b)            The int8 MMA.
//   mma(int* acc, a, b, k_half)    The int8 MMA over half a k-step.
//   FloatFragmentA{upper, lower}   Operand A, as 16 rows of 4 f32. It keeps at least tf32's 11 bits.
//   mma(float* acc, float_a, b)    The tf32 or f32 MMA, with b[4][8] in shared memory.
//   AsyncCopy<BYTES, COPIERS>(to, from, bytes)
//                                  A copy from global to shared memory, by COPIERS consecutive threads.
//
// A copy starts when it is constructed. Its bytes may be read after its `finish()`, then
// `wait_for_copies<PENDING>()`, which waits for all but the last PENDING copies, and then a barrier.
#pragma once

#include "arch/warp.cuh"

// The number of rows in a core matrix, and of f16 values in each row.
constexpr int CORE_MATRIX = 8;
constexpr int CORE_MATRIX_BYTES = CORE_MATRIX * 16;
// The K extent of an f16 MMA.
constexpr int MMA_K = 16;

static_assert(CREW == 4 * CORE_MATRIX);
constexpr int CREWS_IN_WARP = LANES / CREW;

inline int crew_lane() { return threadIdx.x % CREW; }
inline int crew_index() { return warp_index() * CREWS_IN_WARP + lane_index() / CREW; }

// For lane 4g + t of a crew, fragment_row is g and quad_lane is t.
inline int fragment_row() { return crew_lane() / 4; }
inline int quad_lane() { return threadIdx.x % 4; }

// A lane's registers of operand A: the top left, bottom left, top right and bottom right core matrices.
struct Fragment {
  u32 cores[4];
};

// Whether the rows of operand B's core matrices run along K (K-major) or across it (MN-major, only for f16).
enum class Major { K_MAJOR, MN_MAJOR };
