// Which block multiplies which part of a matmul.
//
// The first `whole_tiles` go round the blocks. The chunks of the others, which would fill only part of a last
// round, are laid end to end and cut into a `share` for each block. The blocks that share a tile leave their
// sums in memory, and the last to finish adds them up in the order of their chunks.
#pragma once

#include "arch/sync.cuh"

// A run of chunks in one tile.
struct Piece {
  int tile, first_chunk, chunks;
};

struct Schedule {
  float4* partial_sums;  // two tiles for each block
  u32* arrivals;         // a zero for each warp of each block
  int row_tiles, token_tiles;
  int band;  // token tiles that pass over the weights together: few enough for the L2 cache to keep them
  int whole_tiles, share;
  int chunks;

  class Pieces {
   public:
    explicit Pieces(const Schedule& schedule)
        : s_(schedule), tile_(blockIdx.x), next_(blockIdx.x * schedule.share) {}

    bool next(Piece& piece) {
      if (tile_ < s_.whole_tiles) {
        piece = {tile_, 0, s_.chunks};
        tile_ += gridDim.x;
        return true;
      }
      const int left =
          min((blockIdx.x + 1) * s_.share, (s_.row_tiles * s_.token_tiles - s_.whole_tiles) * s_.chunks) -
          next_;
      const int first = u32(next_) % s_.chunks;
      piece = {s_.whole_tiles + int(u32(next_) / s_.chunks), first, min(left, s_.chunks - first)};
      next_ += piece.chunks;
      return left > 0;
    }

   private:
    const Schedule& s_;
    int tile_, next_;
  };

  // The row tile and the token tile.
  int2 locate(u32 tile) const {
    const u32 first = tile / (band * row_tiles) * band, in_band = tile - first * row_tiles;
    const u32 width = min(band, token_tiles - int(first));
    return {int(in_band / width), int(first + in_band % width)};
  }

  // Adds what other blocks computed of the piece's tile to a warp's sums. False if another block will.
  template <int WARPS, int N>
  __forceinline__ bool complete(Piece piece, int warp, float* sums) const {
    if (piece.chunks == chunks) return true;
    const u32 start = (piece.tile - whole_tiles) * chunks;
    const int first = start / share, last = (start + chunks - 1) / share;
    // A block leaves at most one piece that starts a tile, and one that does not.
    const auto left_by = [&](int block) {
      return partial_sums + (i64(2 * block + (block == first)) * WARPS + warp) * (N / 4 * LANES) +
             lane_index();
    };
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      __stcg(left_by(blockIdx.x) + i / 4 * LANES, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
    if (!is_last_warp(arrivals + first * WARPS + warp, last - first + 1)) return false;

#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = 0;
    // Narrow tiles are short of time, not of registers: their loads from several blocks fly together.
    constexpr int TOGETHER = greatest(1, 32 / N);
#pragma unroll 1
    for (int batch = first; batch <= last; batch += TOGETHER) {
#pragma unroll
      for (int block = batch; block < batch + TOGETHER; ++block) {
        const float4* part = left_by(min(block, last));
#pragma unroll
        for (int i = 0; i < N; i += 4) {
          const float4 x = __ldcg(part + i / 4 * LANES);
          if (block == batch || block <= last)
            sums[i] += x.x, sums[i + 1] += x.y, sums[i + 2] += x.z, sums[i + 3] += x.w;
        }
      }
    }
    return true;
  }
};
