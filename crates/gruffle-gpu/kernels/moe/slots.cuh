// Where a mixture's experts lie in its matrix, which may be a cache with room for only some of them.
//
// Slot 0 of a cache holds zeros, and stands in for every expert that is missing. So the matmuls have no branch for a
// miss. Scales and biases are not cached, and stay in the order of the experts.
#pragma once

#include "arch/prelude.cuh"

struct ExpertSlots {
  const int* table;  // each expert's slot; null if there is no cache

  int of(int expert) const { return table ? table[expert] : expert; }
  bool lacks(int expert) const { return table && table[expert] == 0; }

  // A miss has no weight on the GPU, since the CPU adds its bias too.
  float weight(int expert, float routed) const { return lacks(expert) ? 0 : routed; }
};
