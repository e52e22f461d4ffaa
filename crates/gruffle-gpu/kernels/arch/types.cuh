// The types that the platforms' headers and the kernels share. NVRTC and hipRTC bring no standard headers.
//
// After this file and before a kernel, the host defines constants such as TIER, LANES, BLOCK_K and HAS_TMA:
// src/target/constants.rs documents them. The host also resolves two include names: "platform/" is arch/cuda/
// or arch/hip/, and "tier.cuh" is one of arch/tiers/.
#pragma once

// Each tier has the instructions of the tiers before it.
enum Tier { DP4A, MMA_TURING, MMA, WGMMA };

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// A vector of N 32-bit words, which moves as one load or store.
template <int N>
struct alignas(4 * N) Words {
  u32 at[N];
};

template <bool FIRST, class A, class B>
struct Conditional {
  using Type = A;
};

template <class A, class B>
struct Conditional<false, A, B> {
  using Type = B;
};

// This stands in for std::conditional_t.
template <bool FIRST, class A, class B>
using Either = typename Conditional<FIRST, A, B>::Type;
