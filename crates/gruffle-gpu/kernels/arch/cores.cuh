// The layout in which every tier multiplies: that of the tensor cores.
//
// A core is 8 rows of 16 bytes. In memory they follow each other, which makes one word from each bank. In
// registers a crew of lanes holds it: lane 4g + t has word t of row g. A warp of 64 is two crews.
//
// "tier.cuh" adds to sums of 16 x 8, of which lane 4g + t has columns 2t and 2t + 1 of row g, and then of row
// g + 8. It has
//   Left(fragment)                          16 rows, two cores deep
//   Right::load<ROWS>(first, along)         8 columns: a core in shared memory, and one `along` bytes on
//   CodedRight<ROWS>(first, along, scales)  two of those, [0] and [1], as the low and the high bytes of one.
//                                           Each is less 128, times the f16 scale of its row of the core.
//                                           Cores ALONG share their scales; those ACROSS are `along` apart
//   multiply(float* sums, left, right)      of f16
//   multiply(int* sums, left, right)        of signed bytes
//   multiply(int* sums, left, right, core)  the same, one core deep
//   FloatLeft{upper, lower}                 16 rows of 4 f32, of which 11 bits or more count
//   multiply(float* sums, float_left, b)    with b[4][8] in shared memory
//   Copy<BYTES, COPIERS>(to, from, bytes)   from global to shared memory, by a run of threads
// A copy is on its way once it is made. It is done after its `finish()`, `wait_for_copies<PENDING>()`, which
// leaves the last PENDING alone, and a barrier.
#pragma once

#include "arch/warp.cuh"

constexpr int CORE = 8;
constexpr int CORE_BYTES = CORE * 16;
// The length of a product of f16.
constexpr int MMA_DEPTH = 16;

constexpr int CREW = 4 * CORE;
constexpr int CREWS_IN_WARP = LANES / CREW;

inline int crew_lane() { return threadIdx.x % CREW; }
inline int crew_index() { return warp_index() * CREWS_IN_WARP + lane_index() / CREW; }

// The g and the t of this lane.
inline int core_row() { return crew_lane() / 4; }
inline int quad_lane() { return threadIdx.x % 4; }

// A left operand: the top left, bottom left, top right and bottom right cores.
struct Fragment {
  u32 cores[4];
};

// Which way the rows of a right operand's cores run: along the dot products, or across them (only for f16).
enum class CoreRows { ALONG, ACROSS };
