//! What the KV cache holds. Every back end follows this arithmetic to the bit.
//!
//! A few elements of a key are far larger than the rest, and would leave those only a few codes. So keys that
//! become Q8_0 are [mixed](mix) first, and queries with them, which changes scores only by a factor. Mixing the
//! values too would gain little.

use half::f16;

use crate::{Error, Result};

/// The elements that share a scale.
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
    /// What so many elements take.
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
    /// Of the keys.
    pub keys: CacheType,
    /// Of the values.
    pub values: CacheType,
}

impl CacheTypes {
    /// The default.
    pub const F16: Self = Self { keys: CacheType::F16, values: CacheType::F16 };
    /// The smallest.
    pub const Q8_0: Self = Self { keys: CacheType::Q8_0, values: CacheType::Q8_0 };

    /// What a key and its value take.
    pub fn bytes(self, head_size: usize) -> usize {
        self.keys.bytes(head_size) + self.values.bytes(head_size)
    }

    /// Fails if heads of this size cannot be cached so.
    pub fn check(self, head_size: usize) -> Result<()> {
        if self == Self::F16 || head_size.is_multiple_of(GROUP) {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "the heads have {head_size} elements, and a q8_0 KV cache needs a multiple of {GROUP}: use f16"
        )))
    }

    /// The run that keys and queries are [mixed](mix) in, and so the factor that their products lose.
    pub fn mixed_run(self, head_size: usize) -> usize {
        match self.keys {
            CacheType::F16 => 1,
            CacheType::Q8_0 => 1 << head_size.trailing_zeros(),
        }
    }
}

/// Replaces each run, whose length is a power of two, by its Hadamard transform over that length. Each result
/// is a mean, so nothing that fits f16 ceases to.
#[inline(always)]
pub fn mix(x: &mut [f32], run: usize) {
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

/// The scale and the codes of numbers that fit f16.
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
    use crate::suite::data::Random;

    #[test]
    fn mixing_gives_means_under_the_signs_of_hadamards_matrix() {
        let mut x = [4.0, 8.0, 16.0, 32.0, 4.0, 0.0, 0.0, 0.0];
        mix(&mut x, 4);
        assert_eq!(x, [15.0, -5.0, -9.0, 3.0, 1.0, 1.0, 1.0, 1.0]);
        assert_eq!([64, 96, 512].map(|size| CacheTypes::Q8_0.mixed_run(size)), [64, 32, 512]);
    }

    #[test]
    fn codes_are_within_half_a_step_and_finite_over_the_whole_range() {
        let mut random = Random::named("codes");
        for largest in [0.0, 1e-9, 1e-6, 1.1e-5, 1e-3, 1.0, 3000.0, 65_519.0_f32] {
            let mut group = [-largest; GROUP];
            let others = random.gaussian(GROUP - 1, largest / 4.0);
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
