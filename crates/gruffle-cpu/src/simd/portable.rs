//! Plain loops over the lanes, for any processor. They also say what the other instruction sets must compute.

use std::array::from_fn;

use bytemuck::cast;
use gruffle_core::formats::Block;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::vector::{ByteLine, LANES, Line, Simd, field_mask};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Simd for Portable {
    const SIGNED_BYTES: bool = false;

    type Floats = Line;
    /// A word for each lane, its first byte lowest.
    type Bytes = [u32; LANES];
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

    /// Multiplies and then adds. An FMA would be a library call on a processor without the instruction.
    #[inline]
    fn mul_add(self, a: Line, b: Line, c: Line) -> Line {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    #[inline]
    fn load_bytes(self, line: &ByteLine) -> Self::Bytes {
        cast::<_, Self::Bytes>(*line).map(u32::from_le)
    }

    #[inline]
    fn store_bytes(self, x: Self::Bytes) -> ByteLine {
        cast(x.map(u32::to_le))
    }

    #[inline]
    fn field(self, x: Self::Bytes, bits: usize, from: usize, to: usize) -> Self::Bytes {
        from_fn(|lane| x[lane] >> from << to & u32::from_le_bytes([field_mask(bits, to); 4]))
    }

    #[inline]
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        from_fn(|lane| a[lane] | b[lane])
    }

    #[inline(never)]
    fn look_up(self, table: &[u8; 16], indices: Self::Bytes) -> Self::Bytes {
        indices.map(|word| u32::from_le_bytes(word.to_le_bytes().map(|index| table[usize::from(index % 16)])))
    }

    #[inline]
    fn no_sums(self) -> Self::Sums {
        [0; LANES]
    }

    #[inline]
    fn dot<B: Block>(self, mut sums: Self::Sums, codes: Self::Bytes, x: [i8; 4], _: usize) -> Self::Sums {
        add_products(&mut sums, &codes, x);
        sums
    }

    #[inline]
    fn total(self, sums: Self::Sums) -> Line {
        from_fn(|lane| sums[lane] as f32)
    }
}

/// This is kept out of line: it vectorises there too, and some hundred inlined copies take longer to compile than
/// all other kernels.
#[inline(never)]
fn add_products(sums: &mut [i32; LANES], codes: &[u32; LANES], x: [i8; 4]) {
    for (sum, word) in sums.iter_mut().zip(codes) {
        for (byte, x) in x.into_iter().enumerate() {
            *sum += (word >> (8 * byte) & 0xff).cast_signed() * i32::from(x);
        }
    }
}
