//! Q4_0: 32 codes of 4 bits and a scale.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};
use super::field::Field;

type Codes = Field<4, 0, 16>;

/// A block of Q4_0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q4_0 {
    d: f16,
    codes: [u8; 16],
}

impl Block for Q4_0 {
    const KIND: TensorType = TensorType::Q4_0;
    const GROUP: usize = 32;
    const BITS: u32 = 4;
    const ZERO: u8 = 8;
    const SCALES: RangeInclusive<i8> = 1..=1;
    const MINS: RangeInclusive<u8> = 0..=0;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::scaled(self.d);
        Codes::read(&self.codes, &mut parts.codes);
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        Self { d: parts.d, codes: Codes::write(&parts.codes) }
    }
}
