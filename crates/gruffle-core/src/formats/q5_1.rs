//! Q5_1: 32 codes of 5 bits, a scale and an offset.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};
use super::field::Field;

type LowBits = Field<4, 0, 16>;
type HighBits = Field<1, 4, 1>;

/// A block of Q5_1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q5_1 {
    d: f16,
    lowest: f16,
    high_bits: [u8; 4],
    low_bits: [u8; 16],
}

impl Block for Q5_1 {
    const KIND: TensorType = TensorType::Q5_1;
    const GROUP: usize = 32;
    const BITS: u32 = 5;
    const ZERO: u8 = 0;
    const SCALES: RangeInclusive<i8> = 1..=1;
    const MINS: RangeInclusive<u8> = 1..=1;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::shifted(self.d, self.lowest);
        LowBits::read(&self.low_bits, &mut parts.codes);
        HighBits::read(&self.high_bits, &mut parts.codes);
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        Self {
            d: parts.d,
            lowest: -parts.dmin,
            high_bits: HighBits::write(&parts.codes),
            low_bits: LowBits::write(&parts.codes),
        }
    }
}
