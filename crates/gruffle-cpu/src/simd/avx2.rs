//! AVX2 with FMA and F16C, which x86 processors have had since 2013. A vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use gruffle_core::formats::Block;
use half::{bf16, f16};

use super::vector::{ByteLine, LANES, Line, Simd, field_mask};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Evaluates intrinsics for each of a vector's two registers.
macro_rules! both {
    (|$half:ident| $body:expr) => {
        [both!(@ $half = 0, $body), both!(@ $half = 1, $body)]
    };
    (@ $half:ident = $index:literal, $body:expr) => {{
        let $half = $index;
        // SAFETY: `self` proves that the processor has these instructions, none of which touches memory.
        unsafe { $body }
    }};
}

/// `vpmaddubsw` gives 16-bit sums of two products. Adding those as they are, for as long as they cannot
/// overflow, saves the multiplication that widens each.
#[derive(Clone, Copy)]
pub struct Sums {
    narrow: [__m256i; 2],
    wide: [__m256i; 2],
}

/// How many sums of two products fit in 16 bits.
const fn narrow_run<B: Block>() -> usize {
    let largest_code = if B::BITS == 8 { 128 } else { (1 << B::BITS) - 1 };
    let run = 1 << (i16::MAX as usize / (2 * 127 * largest_code)).ilog2();
    if run < B::GROUP / 4 { run } else { B::GROUP / 4 }
}

/// An optimisation barrier, which has a sum computed at this point. The compiler would otherwise finish one token
/// of a tile before it starts the next, and spill the codes to the stack for that.
#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

impl Simd for Avx2 {
    const SIGNED_BYTES: bool = true;

    type Floats = [__m256; 2];
    type Bytes = [__m256i; 2];
    type Sums = Sums;

    #[inline]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Self::Floats {
        both!(|_half| _mm256_set1_ps(x))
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
        let x: [__m128i; 2] = cast(*x);
        both!(|half| _mm256_cvtph_ps(x[half]))
    }

    #[inline(always)]
    fn widen_bf16(self, x: &[bf16; LANES]) -> Self::Floats {
        let x: [__m128i; 2] = cast(*x);
        both!(|half| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(x[half]))))
    }

    #[inline(always)]
    fn widen_i8(self, x: &[i8; LANES]) -> Self::Floats {
        let x: [i64; 2] = cast(*x);
        both!(|half| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(x[half]))))
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        both!(|half| _mm256_mul_ps(a[half], b[half]))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        both!(|half| _mm256_fmadd_ps(a[half], b[half], c[half]))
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
        both!(|half| {
            let distance = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = if from > to {
                _mm256_srl_epi16(x[half], distance)
            } else {
                _mm256_sll_epi16(x[half], distance)
            };
            _mm256_and_si256(moved, _mm256_set1_epi8(field_mask(bits, to).cast_signed()))
        })
    }

    #[inline(always)]
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        both!(|half| _mm256_or_si256(a[half], b[half]))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], indices: Self::Bytes) -> Self::Bytes {
        both!(|half| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), indices[half]))
    }

    #[inline(always)]
    fn no_sums(self) -> Sums {
        Sums { narrow: bytemuck::Zeroable::zeroed(), wide: bytemuck::Zeroable::zeroed() }
    }

    #[inline(always)]
    fn dot<B: Block>(self, sums: Sums, codes: Self::Bytes, x: [i8; 4], index: usize) -> Sums {
        let narrow = both!(|half| {
            let (codes, x) = (codes[half], _mm256_set1_epi32(cast(x)));
            let products = match B::BITS {
                // Two products of unsigned bytes could saturate, so the codes' signs move over to x.
                8 => _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)),
                _ => _mm256_maddubs_epi16(codes, x),
            };
            pin(_mm256_add_epi16(sums.narrow[half], products))
        });
        if !(index + 1).is_multiple_of(const { narrow_run::<B>() }) {
            return Sums { narrow, ..sums };
        }
        let wide = both!(|half| {
            let widened = _mm256_madd_epi16(narrow[half], _mm256_set1_epi16(1));
            pin(_mm256_add_epi32(sums.wide[half], widened))
        });
        Sums { wide, ..self.no_sums() }
    }

    #[inline(always)]
    fn total(self, sums: Sums) -> Self::Floats {
        both!(|half| _mm256_cvtepi32_ps(sums.wide[half]))
    }
}
