// What a layer does to its scores before the softmax, as the program's ScoreMod defines it.
#pragma once

#include "common/activation.cuh"

enum class ScoreMod { None, SoftCap, Temperature };

struct ScoreSettings {
  float cap, inverse_cap;  // the soft cap, in units of scores that have yet to be scaled
  float growth;
  int period;

  // The scores are accumulators of two rows, whose queries are at `positions`: see attention/softmax.cuh.
  template <ScoreMod MOD, int N>
  __forceinline__ void apply(float (&scores)[N], const int (&positions)[2]) const {
    if constexpr (MOD == ScoreMod::SoftCap) {
      // The hardware's tanh has only 11 bits, so this uses tanh(x) = 2 * sigmoid(2x) - 1.
      // A range-based for loop would move the scores into local memory.
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = 2 * cap * sigmoid(2 * inverse_cap * scores[i]) - cap;
    } else if constexpr (MOD == ScoreMod::Temperature) {
      const float factors[] = {temperature(positions[0]), temperature(positions[1])};
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] *= factors[i / 2 % 2];
    }
  }

 private:
  float temperature(u32 position) const { return 1 + growth * logf(1 + position / period); }
};
