//! Q3_K: 16 groups of 16 codes of 3 bits, each group with a signed scale of 6 bits.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};
use super::field::Field;

type LowBits = Field<2, 0, 32>;
type HighBits = Field<1, 2, 32>;
type ScaleLowBits = Field<4, 0, 8>;
type ScaleHighBits = Field<2, 4, 4>;

/// A block of Q3_K.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q3_K {
    high_bits: [u8; 32],
    low_bits: [u8; 64],
    scale_low_bits: [u8; 8],
    scale_high_bits: [u8; 4],
    d: f16,
}

impl Block for Q3_K {
    const KIND: TensorType = TensorType::Q3_K;
    const GROUP: usize = 16;
    const BITS: u32 = 3;
    const ZERO: u8 = 4;
    const SCALES: RangeInclusive<i8> = -32..=31;
    const MINS: RangeInclusive<u8> = 0..=0;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::new(self.d, f16::ZERO);
        let mut biased = [0; 16];
        ScaleLowBits::read(&self.scale_low_bits, &mut biased);
        ScaleHighBits::read(&self.scale_high_bits, &mut biased);
        parts.scales = biased.map(|scale| scale.cast_signed() - 32);
        LowBits::read(&self.low_bits, &mut parts.codes);
        HighBits::read(&self.high_bits, &mut parts.codes);
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        let biased = parts.scales.map(|scale| (scale + 32).cast_unsigned());
        Self {
            high_bits: HighBits::write(&parts.codes),
            low_bits: LowBits::write(&parts.codes),
            scale_low_bits: ScaleLowBits::write(&biased),
            scale_high_bits: ScaleHighBits::write(&biased),
            d: parts.d,
        }
    }
}
