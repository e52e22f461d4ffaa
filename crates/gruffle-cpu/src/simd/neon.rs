//! NEON with the dot product of Armv8.2: Apple's chips, Graviton 2, Raspberry Pi 5. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::{Zeroable, cast};
use gruffle_core::formats::Block;
use half::{bf16, f16};

use super::vector::{ByteLine, LANES, Line, Simd, field_mask};

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Evaluates intrinsics for each of a vector's four registers.
macro_rules! all {
    (|$part:ident| $body:expr) => {
        all!(@ $part, $body, 0 1 2 3)
    };
    (@ $part:ident, $body:expr, $($index:literal)*) => {
        [$({
            let $part = $index;
            // SAFETY: `self` proves that the processor has these instructions, none of which touches memory.
            unsafe { $body }
        }),*]
    };
}

/// This instruction and the one after it are inline assembly, because stable Rust has no intrinsics for them.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: int32x4_t, a: uint8x16_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only the registers that it names.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[0]", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_halves(halves: uint16x4_t) -> float32x4_t {
    let wide;
    // SAFETY: it touches only the registers that it names.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack))
    };
    wide
}

impl Simd for Neon {
    const SIGNED_BYTES: bool = true;

    type Floats = [float32x4_t; 4];
    type Bytes = [uint8x16_t; 4];
    type Sums = [int32x4_t; 4];

    #[inline]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves that the processor has this feature.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::Floats {
        all!(|_part| vdupq_n_f32(x))
    }

    #[inline(always)]
    fn load(self, line: &Line) -> Self::Floats {
        cast(*line)
    }

    #[inline(always)]
    fn store(self, x: Self::Floats) -> Line {
        cast(x)
    }

    #[inline(always)]
    fn widen_f16(self, x: &[f16; LANES]) -> Self::Floats {
        let x: [uint16x4_t; 4] = cast(*x);
        all!(|part| widen_halves(x[part]))
    }

    #[inline(always)]
    fn widen_bf16(self, x: &[bf16; LANES]) -> Self::Floats {
        let x: [uint16x4_t; 4] = cast(*x);
        all!(|part| vreinterpretq_f32_u32(vshll_n_u16::<16>(x[part])))
    }

    #[inline(always)]
    fn widen_i8(self, x: &[i8; LANES]) -> Self::Floats {
        let x: [int8x8_t; 2] = cast(*x);
        all!(|part| {
            let shorts: [int16x4_t; 2] = cast(vmovl_s8(x[part / 2]));
            vcvtq_f32_s32(vmovl_s16(shorts[part % 2]))
        })
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        all!(|part| vmulq_f32(a[part], b[part]))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        all!(|part| vfmaq_f32(c[part], a[part], b[part]))
    }

    #[inline(always)]
    fn load_bytes(self, line: &ByteLine) -> Self::Bytes {
        cast(*line)
    }

    #[inline(always)]
    fn store_bytes(self, x: Self::Bytes) -> ByteLine {
        cast(x)
    }

    #[inline(always)]
    fn field(self, x: Self::Bytes, bits: usize, from: usize, to: usize) -> Self::Bytes {
        // A negative distance shifts to the right.
        let distance = to as i8 - from as i8;
        all!(|part| vandq_u8(vshlq_u8(x[part], vdupq_n_s8(distance)), vdupq_n_u8(field_mask(bits, to))))
    }

    #[inline(always)]
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        all!(|part| vorrq_u8(a[part], b[part]))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], indices: Self::Bytes) -> Self::Bytes {
        all!(|part| vqtbl1q_u8(cast(*table), indices[part]))
    }

    #[inline(always)]
    fn no_sums(self) -> Self::Sums {
        Zeroable::zeroed()
    }

    #[inline(always)]
    fn dot<B: Block>(self, sums: Self::Sums, codes: Self::Bytes, x: [i8; 4], _: usize) -> Self::Sums {
        all!(|part| signed_dot(sums[part], codes[part], vdupq_n_s32(cast(x))))
    }

    #[inline(always)]
    fn total(self, sums: Self::Sums) -> Self::Floats {
        all!(|part| vcvtq_f32_s32(sums[part]))
    }
}
