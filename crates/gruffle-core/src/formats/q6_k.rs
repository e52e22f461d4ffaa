//! Q6_K: 16 groups of 16 codes of 6 bits, each group with a signed scale of 8 bits.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};
use super::field::Field;

type LowBits = Field<4, 0, 64>;
type HighBits = Field<2, 4, 32>;

/// A block of Q6_K.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q6_K {
    low_bits: [u8; 128],
    high_bits: [u8; 64],
    scales: [i8; 16],
    d: f16,
}

impl Block for Q6_K {
    const KIND: TensorType = TensorType::Q6_K;
    const GROUP: usize = 16;
    const BITS: u32 = 6;
    const ZERO: u8 = 32;
    const SCALES: RangeInclusive<i8> = -128..=127;
    const MINS: RangeInclusive<u8> = 0..=0;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::new(self.d, f16::ZERO);
        parts.scales = self.scales;
        LowBits::read(&self.low_bits, &mut parts.codes);
        HighBits::read(&self.high_bits, &mut parts.codes);
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        Self {
            low_bits: LowBits::write(&parts.codes),
            high_bits: HighBits::write(&parts.codes),
            scales: parts.scales,
            d: parts.d,
        }
    }
}
