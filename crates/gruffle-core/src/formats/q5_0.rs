//! Q5_0: 32 codes of 5 bits and a scale.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};
use super::field::Field;

type LowBits = Field<4, 0, 16>;
type HighBits = Field<1, 4, 1>;

/// A block of Q5_0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q5_0 {
    d: f16,
    high_bits: [u8; 4],
    low_bits: [u8; 16],
}

impl Block for Q5_0 {
    const KIND: TensorType = TensorType::Q5_0;
    const GROUP: usize = 32;
    const BITS: u32 = 5;
    const ZERO: u8 = 16;
    const SCALES: RangeInclusive<i8> = 1..=1;
    const MINS: RangeInclusive<u8> = 0..=0;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::scaled(self.d);
        LowBits::read(&self.low_bits, &mut parts.codes);
        HighBits::read(&self.high_bits, &mut parts.codes);
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        Self { d: parts.d, high_bits: HighBits::write(&parts.codes), low_bits: LowBits::write(&parts.codes) }
    }
}
