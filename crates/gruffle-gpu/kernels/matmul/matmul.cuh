// Weights of any format times two or more tokens, on wgmma.
//
// Maths:  sums[row][token] = weights[row] . operand[token], in f16 with f32 sums.
// Layout: weights/slab.cuh and matmul/operand.cuh. The weights are the left operand, because that one may
// come
//         from registers: they are unpacked on their way there, and never exist as f16 in memory.
// Split:  a block takes tiles of ROWS x TOKENS as matmul/schedule.cuh says. One warp copies weights and
//         another activations, a chunk to a slot. Eight warps multiply, each its own strips by all the tile's
//         tokens. They unpack the next fragments while the tensor cores work on the last.
// Limit:  the tensor cores and the card's power for wide tiles; memory bandwidth for narrow ones.
#pragma once

#include "arch/wgmma.cuh"
#include "matmul/epilogues.cuh"
#include "matmul/schedule.cuh"
#include "ring.cuh"
#include "weights/matrix.cuh"

template <int ROWS, int TOKENS, class Epilogue, class... Formats>
struct Matmul {
  Matrix matrix;
  Operand operand;
  Schedule schedule;
  i64 tokens;
  Epilogue epilogue;

  void run() const {
    start_next_kernel();
    Ring ring(shared_memory(), SLOTS, SLOT_BYTES);
    const int warp = warp_index();
    if (warp == 0) ring.initialize(2, WARPS);
    __syncthreads();
    if (warp < WARPS) {
      if constexpr (TRADES_REGISTERS) take_registers();
      multiply_tiles(ring, warp);
    } else {
      if constexpr (TRADES_REGISTERS) give_registers();
      if (warp == WARPS) copy_weights(ring);
      if (warp == WARPS + 1) copy_activations(ring);
    }
  }

 private:
  static constexpr int WARPS = 8;
  static constexpr int STRIPS = ROWS / STRIP / WARPS;  // of a warp
  static constexpr int SUMS = TOKENS / 2;              // of a lane, for each strip
  static constexpr bool TRADES_REGISTERS = THREADS == 3 * WARPGROUP;
#ifndef LOOP
#define LOOP 2
#endif
  // Steps in a group of wgmmas. Two groups' fragments are alive at once.
  static constexpr int GROUP_STEPS = LOOP == 0 ? 4 : 2;

  static constexpr int ACTIVATION_BYTES = TOKENS * Operand::TOKEN_BYTES;
  static constexpr int SLOT_BYTES = ACTIVATION_BYTES + ROWS / STRIP * greatest(Formats::Slab::BYTES...);
  static constexpr int SLOTS = Ring::slots_in(SHARED_BYTES, SLOT_BYTES);
  static_assert(SLOTS >= 2 && SLOT_BYTES % CORE_BYTES == 0);

  // Starts before the kernel that makes the activations has ended.
  __forceinline__ void copy_weights(Ring& ring) const {
    Schedule::Pieces pieces(schedule);
    for (Piece piece; pieces.next(piece);) {
      const int first_strip = schedule.locate(piece.tile).x * (ROWS / STRIP);
      matrix.with_strip<Formats...>(first_strip, [&]<class Slab>(const u8* slabs) {
        const i64 strip_bytes = matrix.chunks * Slab::BYTES;
        for (int chunk = piece.first_chunk; chunk < piece.first_chunk + piece.chunks; ++chunk) {
          ring.fill(ROWS / STRIP * Slab::BYTES, [&](u8* slot, Barrier& full) {
            const u8* from = slabs + chunk * Slab::BYTES;
#pragma unroll
            for (int strip = 0; strip < ROWS / STRIP; ++strip, from += strip_bytes) {
              u8* to = slot + ACTIVATION_BYTES + strip * Slab::BYTES;
              TOKENS < 128 ? stream_async(to, from, Slab::BYTES, full) : copy_async(to, from, Slab::BYTES, full);
            }
          });
        }
      });
    }
  }

  __forceinline__ void copy_activations(Ring& ring) const {
    wait_for_earlier_kernels();
    Schedule::Pieces pieces(schedule);
    for (Piece piece; pieces.next(piece);) {
      const int first_token = schedule.locate(piece.tile).y * TOKENS;
      // What a short tile leaves in the slot only reaches the sums of tokens that do not exist.
      const int bytes = min(TOKENS, round_up(int(tokens) - first_token, CORE)) * Operand::TOKEN_BYTES;
      for (int chunk = piece.first_chunk; chunk < piece.first_chunk + piece.chunks; ++chunk) {
        const u8* from = operand.at<u8>(first_token, 0) + chunk * operand.chunk_bytes;
ring.fill(bytes, [&](u8* slot, Barrier& full) { copy_async(slot, from, bytes, full); });
      }
    }
  }

  __forceinline__ void multiply_tiles(Ring& ring, int warp) const {
    wait_for_earlier_kernels();
    Schedule::Pieces pieces(schedule);
    for (Piece piece; pieces.next(piece);) {
      const int2 tile = schedule.locate(piece.tile);
      const int row = tile.x * ROWS + warp * STRIPS * STRIP + 2 * core_row();
      float2 row_scales[STRIPS];
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) row_scales[strip] = matrix.scales(row + strip * STRIP);

      // Each format has its own sums: where two main loops meet, the assembler serialises their wgmmas.
      matrix.with_strip<Formats...>(tile.x * (ROWS / STRIP), [&]<class Slab>(const u8*) {
        float sums[STRIPS * SUMS];
        multiply<Slab>(ring, warp, piece.chunks, sums);
        if (schedule.complete<WARPS, STRIPS * SUMS>(piece, warp, sums))
          finish(sums, row_scales, row, tile.y * TOKENS);
      });
    }
  }

  template <class Slab>
  static __forceinline__ void multiply(Ring& ring, int warp, int chunks, float (&sums)[STRIPS * SUMS]) {
    Ring::Draining previous;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Ring::Draining slot = ring.drain();
      const SharedMatrix activations(slot.bytes, CORE_BYTES, CORE * Operand::TOKEN_BYTES);
      Slab slabs[STRIPS];
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        slabs[strip].load(slot.bytes + ACTIVATION_BYTES + (warp * STRIPS + strip) * Slab::BYTES);
      }
#pragma unroll
      for (int first = 0; first < SLAB_STEPS; first += GROUP_STEPS) {
        Fragment weights[GROUP_STEPS * STRIPS];
#pragma unroll
        for (int i = 0; i < GROUP_STEPS * STRIPS; ++i)
          weights[i] = slabs[i % STRIPS].fragment(first + i / STRIPS);
        pin(weights);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < GROUP_STEPS * STRIPS; ++i) {
          const int step = first + i / STRIPS;
          wgmma<TOKENS>(sums + i % STRIPS * SUMS, weights[i], activations + 2 * CORE_BYTES * step,
                        chunk + step > 0);
        }
        wgmma_commit();
        if (LOOP == 2 && first == 6)
          wgmma_wait<0>();
        else
          wgmma_wait<1>();
        if (LOOP != 2 && first == 0 && chunk > 0) previous.release();
        if (LOOP == 1 && first > 0 && first + GROUP_STEPS < SLAB_STEPS) end_basic_block(chunk);
      }
      if (LOOP == 2) slot.release();
      previous = slot;
    }
    wgmma_wait<0>();
    pin(sums);
    if (LOOP != 2) previous.release();
  }

  __forceinline__ void finish(const float (&sums)[STRIPS * SUMS], const float2 (&row_scales)[STRIPS], int row,
                              int first_token) const {
    // Loaded before the first store, which the compiler would not move them across.
    const int token = first_token + 2 * quad_lane();
    float2 token_scales[TOKENS / CORE];
#pragma unroll
    for (int group = 0; group < TOKENS / CORE; ++group) {
      token_scales[group] = reinterpret_cast<const float2*>(operand.scales + token)[group * CORE / 2];
    }
    const int remaining = int(tokens) - first_token;
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      auto store = epilogue.for_many(row + strip * STRIP, token);
      const float2 r = row_scales[strip];
#pragma unroll
      for (int group = 0; group < TOKENS / CORE; ++group) {
        if (group * CORE % TOKEN_PADDING == 0 && group * CORE >= remaining) break;
        const float* s = sums + strip * SUMS + 4 * group;
        store(Patch{.sums = {{s[0] * r.x, s[2] * r.y}, {s[1] * r.x, s[3] * r.y}},
                    .scales = {token_scales[group].x, token_scales[group].y},
                    .offset = group * CORE,
                    .remaining = int(tokens) - token});
      }
    }
  }
};
