// Hopper's asynchronous MMA (wgmma), which the four warps of a warpgroup issue together.
//
// acc (64 x N) += a (64 x 16) * b (16 x N). Each warp has 16 rows of the accumulators, as N / 8 tiles in the
// layout of arch/fragment.cuh.
#pragma once

#include "arch/fragment.cuh"
#include "arch/hopper.cuh"

constexpr int WARPGROUP = 4 * LANES;

// The bytes in a row of a swizzled operand.
constexpr int SWIZZLE_BYTES = SWIZZLE_ALIGNMENT / CORE_MATRIX;

// A wgmma descriptor of an operand in shared memory. Contiguous core matrices cause no bank conflicts, so that
// layout needs no swizzle.
struct SmemDescriptor {
  u64 descriptor;

  // The strides are the bytes from one core matrix to the next along K, and along M or N.
  SmemDescriptor(const void* start, int k_stride, int mn_stride)
      : descriptor(shared_address(start) >> 4 | u64(k_stride >> 4) << 16 | u64(mn_stride >> 4) << 32) {}

  // A K-major operand whose rows are contiguous, with piece p of row r in place p ^ (r % 8). A piece has 16 bytes, and
  // `start` must be aligned to eight rows.
  static SmemDescriptor swizzled(const void* start) {
    SmemDescriptor result(start, 16, SWIZZLE_ALIGNMENT);
    result.descriptor |= 1ull << 62;
    return result;
  }

  int mn_stride() const { return descriptor >> 32 << 4; }

  SmemDescriptor operator+(int bytes) const {
    SmemDescriptor moved = *this;
    moved.descriptor = descriptor >> 32 << 32 | u32(descriptor) + (bytes >> 4);
    return moved;
  }
};

// This fence must stand between writing registers and the first wgmma that uses them.
inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups are running.
template <int PENDING>
inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across a wgmma fence or wait.
inline void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
inline void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

template <class T, int N>
inline void pin(T (&array)[N]);

inline void pin(Fragment& fragment) { pin(fragment.cores); }

template <class T, int N>
inline void pin(T (&array)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(array[i]);
}

// For warp specialization, setmaxnreg moves registers from the producer warpgroup to the two consumer
// warpgroups. The block must have exactly those three.
inline void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
inline void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

// Inline assembly has no arrays, so each width spells out its registers.
// clang-format off
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_96 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_128 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_160 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_192 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_224 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_256 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ACC_8(s) "+f"((s)[0]), "+f"((s)[1]), "+f"((s)[2]), "+f"((s)[3])
#define ACC_16(s) ACC_8(s), ACC_8(s + 4)
#define ACC_32(s) ACC_16(s), ACC_16(s + 8)
#define ACC_64(s) ACC_32(s), ACC_32(s + 16)
#define ACC_96(s) ACC_64(s), ACC_32(s + 32)
#define ACC_128(s) ACC_96(s), ACC_32(s + 48)
#define ACC_160(s) ACC_128(s), ACC_32(s + 64)
#define ACC_192(s) ACC_160(s), ACC_32(s + 80)
#define ACC_224(s) ACC_192(s), ACC_32(s + 96)
#define ACC_256(s) ACC_224(s), ACC_32(s + 112)
#define WGMMA_OF(n, SCALE_D, OPERANDS, ...)                                                               \
  if constexpr (N == n)                                                                                   \
    asm volatile("{.reg .pred keep; setp.ne.b32 keep, " SCALE_D ", 0;\n"                                  \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" NAMES_##n "}, " OPERANDS ";}" \
                 : ACC_##n(acc) : "r"(int(accumulate)), __VA_ARGS__)
#define FROM_REGISTERS \
  "r"(a.cores[0]), "r"(a.cores[1]), "r"(a.cores[2]), "r"(a.cores[3]), \
  "l"(b.descriptor), "n"(int(MAJOR))

// Takes operand A from registers. Without `accumulate` the old accumulators count as zero: zeroing them by
// hand would make the assembler serialise the wgmmas.
template <int N, Major MAJOR = Major::K_MAJOR>
inline void wgmma(float* acc, const Fragment& a, SmemDescriptor b, bool accumulate) {
  static_assert(N % CORE_MATRIX == 0 && N >= CORE_MATRIX && N <= 256);
  // A width that is not listed below takes several instructions. Its operand must not be swizzled.
  if constexpr (constexpr int LOWEST = N & -N, REST = N - LOWEST; REST > 0 && LOWEST < 32) {
    wgmma<REST, MAJOR>(acc, a, b, accumulate);
    wgmma<LOWEST, MAJOR>(acc + REST / 2, a, b + REST / CORE_MATRIX * b.mn_stride(), accumulate);
  }
  WGMMA_OF(8, "%4", "{%5, %6, %7, %8}, %9, keep, 1, 1, %10", FROM_REGISTERS);
  WGMMA_OF(16, "%8", "{%9, %10, %11, %12}, %13, keep, 1, 1, %14", FROM_REGISTERS);
  WGMMA_OF(32, "%16", "{%17, %18, %19, %20}, %21, keep, 1, 1, %22", FROM_REGISTERS);
  WGMMA_OF(64, "%32", "{%33, %34, %35, %36}, %37, keep, 1, 1, %38", FROM_REGISTERS);
  WGMMA_OF(96, "%48", "{%49, %50, %51, %52}, %53, keep, 1, 1, %54", FROM_REGISTERS);
  WGMMA_OF(128, "%64", "{%65, %66, %67, %68}, %69, keep, 1, 1, %70", FROM_REGISTERS);
  WGMMA_OF(160, "%80", "{%81, %82, %83, %84}, %85, keep, 1, 1, %86", FROM_REGISTERS);
  WGMMA_OF(192, "%96", "{%97, %98, %99, %100}, %101, keep, 1, 1, %102", FROM_REGISTERS);
  WGMMA_OF(224, "%112", "{%113, %114, %115, %116}, %117, keep, 1, 1, %118", FROM_REGISTERS);
  WGMMA_OF(256, "%128", "{%129, %130, %131, %132}, %133, keep, 1, 1, %134", FROM_REGISTERS);
}

// Takes both operands from shared memory.
template <int N>
inline void wgmma(float* acc, SmemDescriptor a, SmemDescriptor b, bool accumulate) {
  static_assert(N == 32 || N == 64 || N == 128);
  WGMMA_OF(32, "%16", "%17, %18, keep, 1, 1, 0, 0", "l"(a.descriptor), "l"(b.descriptor));
  WGMMA_OF(64, "%32", "%33, %34, keep, 1, 1, 0, 0", "l"(a.descriptor), "l"(b.descriptor));
  WGMMA_OF(128, "%64", "%65, %66, keep, 1, 1, 0, 0", "l"(a.descriptor), "l"(b.descriptor));
}
// clang-format on
