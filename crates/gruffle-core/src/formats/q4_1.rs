//! Q4_1: 32 codes of 4 bits, a scale and an offset.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};
use super::field::Field;

type Codes = Field<4, 0, 16>;

/// A block of Q4_1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q4_1 {
    d: f16,
    lowest: f16,
    codes: [u8; 16],
}

impl Block for Q4_1 {
    const KIND: TensorType = TensorType::Q4_1;
    const GROUP: usize = 32;
    const BITS: u32 = 4;
    const ZERO: u8 = 0;
    const SCALES: RangeInclusive<i8> = 1..=1;
    const MINS: RangeInclusive<u8> = 1..=1;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::shifted(self.d, self.lowest);
        Codes::read(&self.codes, &mut parts.codes);
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        Self { d: parts.d, lowest: -parts.dmin, codes: Codes::write(&parts.codes) }
    }
}
