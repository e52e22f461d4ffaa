//! Plain loops over the lanes, for any processor. They also say what the other instruction sets must compute.

use std::array::from_fn;

use gruffle_core::formats::Block;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{ByteLine, LANES, Line, Simd, field_mask};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Simd for Portable {
    const SIGNED_BYTES: bool = false;

    type Floats = Line;
    type Bytes = ByteLine;
    type Sums = [i32; LANES];

    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn prefetch(self, _: *const u8) {}

    #[inline]
    fn splat(self, x: f32) -> Line {
        [x; LANES]
    }

    #[inline]
    fn load(self, line: &Line) -> Line {
        *line
    }

    #[inline]
    fn store(self, x: Line) -> Line {
        x
    }

    #[inline]
    fn widen_f16(self, x: &[f16; LANES]) -> Line {
        let mut wide = [0.0; LANES];
        x.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline]
    fn widen_bf16(self, x: &[bf16; LANES]) -> Line {
        from_fn(|lane| f32::from_bits(u32::from(x[lane].to_bits()) << 16))
    }

    #[inline]
    fn widen_i8(self, x: &[i8; LANES]) -> Line {
        from_fn(|lane| x[lane].into())
    }

    #[inline]
    fn mul(self, a: Line, b: Line) -> Line {
        from_fn(|lane| a[lane] * b[lane])
    }

    /// Not fused, since that is a library call on a processor without the instruction.
    #[inline]
    fn mul_add(self, a: Line, b: Line, c: Line) -> Line {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    #[inline]
    fn load_bytes(self, line: &ByteLine) -> ByteLine {
        *line
    }

    #[inline]
    fn store_bytes(self, x: ByteLine) -> ByteLine {
        x
    }

    #[inline]
    fn field(self, x: ByteLine, bits: usize, from: usize, to: usize) -> ByteLine {
        from_fn(|byte| x[byte] >> from << to & field_mask(bits, to))
    }

    #[inline]
    fn or(self, a: ByteLine, b: ByteLine) -> ByteLine {
        from_fn(|byte| a[byte] | b[byte])
    }

    #[inline]
    fn no_sums(self) -> Self::Sums {
        [0; LANES]
    }

    #[inline]
    fn dot<B: Block>(self, mut sums: Self::Sums, codes: ByteLine, x: [i8; 4], _: usize) -> Self::Sums {
        for (sum, codes) in sums.iter_mut().zip(codes.as_chunks::<4>().0) {
            *sum += codes.iter().zip(x).map(|(&code, x)| i32::from(code) * i32::from(x)).sum::<i32>();
        }
        sums
    }

    #[inline]
    fn total(self, sums: Self::Sums) -> Line {
        from_fn(|lane| sums[lane] as f32)
    }
}
