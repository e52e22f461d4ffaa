//! What the KV cache holds. Every back end follows this arithmetic to the bit.
//!
//! Keys have outlier channels, which would leave the other elements only a few codes of Q8_0. So such keys are
//! rotated by a [Hadamard transform](hadamard) first, and queries with them, which changes scores only by a known
//! factor. Rotating the values too would gain little.

use half::f16;

use crate::error::{Error, Result};

/// Positions in a page of the KV cache.
pub const PAGE_TOKENS: usize = 64;

/// The two kinds of attention layer, each of which numbers its pages by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Paging {
    /// Full attention, which keeps every position.
    Whole,
    /// Sliding-window attention, which gives up the pages that have left its window.
    Window,
}

/// How many elements of a Q8_0 cache share a scale.
pub const GROUP: usize = 32;
/// The largest scale under which every code is a finite f16.
const LARGEST_SCALE: f32 = 515.5;

/// How cached keys or values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CacheType {
    /// Each element is rounded to f16.
    #[default]
    F16,
    /// Each 32 elements are signed bytes with an f16 scale.
    Q8_0,
}

impl CacheType {
    /// The bytes that so many elements take.
    pub fn bytes(self, elements: usize) -> usize {
        match self {
            Self::F16 => elements * size_of::<f16>(),
            Self::Q8_0 => elements + elements / GROUP * size_of::<f16>(),
        }
    }
}

/// The types of a layer's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheTypes {
    /// The type of the keys.
    pub keys: CacheType,
    /// The type of the values.
    pub values: CacheType,
}

impl CacheTypes {
    /// Keys and values in f16, which is the default.
    pub const F16: Self = Self { keys: CacheType::F16, values: CacheType::F16 };
    /// Keys and values in Q8_0, which takes the least memory.
    pub const Q8_0: Self = Self { keys: CacheType::Q8_0, values: CacheType::Q8_0 };

    /// The bytes that one head's key and value take.
    pub fn bytes(self, head_size: usize) -> usize {
        self.keys.bytes(head_size) + self.values.bytes(head_size)
    }

    /// Fails if heads of this size cannot be stored in these types.
    pub fn check(self, head_size: usize) -> Result<()> {
        if self == Self::F16 || head_size.is_multiple_of(GROUP) {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "the heads have {head_size} elements, and a q8_0 KV cache needs a multiple of {GROUP}: use f16"
        )))
    }

    /// The size of the [`hadamard`] transform of keys and queries, which is 1 for none. It divides their dot
    /// products by that size, so attention multiplies the scores by it.
    pub fn hadamard_size(self, head_size: usize) -> usize {
        match self.keys {
            CacheType::F16 => 1,
            CacheType::Q8_0 => 1 << head_size.trailing_zeros(),
        }
    }
}

/// Applies the fast Walsh-Hadamard transform to each `run` elements, which is a power of two. It divides by `run`
/// and not by its root, so every result is a mean and cannot overflow f16.
#[inline(always)]
pub fn hadamard(x: &mut [f32], run: usize) {
    for stride in (0..run.ilog2()).map(|power| 1 << power) {
        for both in x.chunks_exact_mut(2 * stride) {
            let (first, second) = both.split_at_mut(stride);
            for (a, b) in first.iter_mut().zip(second) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
    }
    let factor = (run as f32).recip();
    for x in x {
        *x *= factor;
    }
}

/// Quantizes a group to Q8_0 by its absmax, and returns the scale and the codes. The numbers must fit f16.
#[inline(always)]
pub fn quantize(group: &[f32; GROUP]) -> (f16, [i8; GROUP]) {
    let largest = group.iter().fold(0.0, |largest, x| x.abs().max(largest));
    // With the least f16 added, a tiny scale is not rounded to less than its codes need, or to zero.
    let step = (largest + 127.0 * f16::MIN_POSITIVE_SUBNORMAL.to_f32_const()) * (1.0 / 127.0);
    let scale = f16::from_f32(step.min(LARGEST_SCALE));
    let inverse = scale.to_f32().recip();
    (scale, group.map(|x| (x * inverse).round_ties_even() as i8))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::random_tensor;

    #[test]
    fn the_transform_gives_means_under_the_signs_of_hadamards_matrix() {
        let mut x = [4.0, 8.0, 16.0, 32.0, 4.0, 0.0, 0.0, 0.0];
        hadamard(&mut x, 4);
        assert_eq!(x, [15.0, -5.0, -9.0, 3.0, 1.0, 1.0, 1.0, 1.0]);
        assert_eq!([64, 96, 512].map(|size| CacheTypes::Q8_0.hadamard_size(size)), [64, 32, 512]);
    }

    #[test]
    fn codes_are_within_half_a_step_and_finite_over_the_whole_range() {
        let normal = random_tensor("normal", &[GROUP - 1], gruffle_gguf::TensorType::F32, 1.0, 1);
        let normal = normal.data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        for largest in [0.0, 1e-9, 1e-6, 1.1e-5, 1e-3, 1.0, 3000.0, 65_519.0_f32] {
            let mut group = [-largest; GROUP];
            let others = normal.clone().map(|x| x * largest / 4.0);
            group[1..].iter_mut().zip(others).for_each(|(x, other)| *x = other.clamp(-largest, largest));
            let (scale, codes) = quantize(&group);
            let step = scale.to_f32();
            assert!(step <= largest / 126.9 + 1e-7, "{largest}");
            for (x, code) in group.into_iter().zip(codes) {
                let kept = f32::from(code) * step;
                assert!((kept - x).abs() <= 0.5001 * step && f16::from_f32(kept).is_finite(), "{x}: {kept}");
            }
        }
    }

    #[test]
    fn codes_take_17_bytes_of_32_and_need_whole_groups() {
        assert_eq!([CacheTypes::F16, CacheTypes::Q8_0].map(|types| types.bytes(128)), [512, 272]);
        assert!(CacheTypes::F16.check(80).is_ok() && CacheTypes::Q8_0.check(96).is_ok());
        let error = CacheTypes { values: CacheType::Q8_0, ..CacheTypes::F16 }.check(80).unwrap_err();
        assert!(error.to_string().contains("80 elements, and a q8_0 KV cache needs a multiple of 32"));
    }
}
