//! Q5_K: 8 groups of 32 codes of 5 bits, each group with a scale and a min of 6 bits.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};
use super::field::Field;
use super::q4_k::SixBitGroups;

type LowBits = Field<4, 0, 32>;
type HighBits = Field<1, 4, 32>;

/// A block of Q5_K.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q5_K {
    d: f16,
    dmin: f16,
    groups: SixBitGroups,
    high_bits: [u8; 32],
    low_bits: [u8; 128],
}

impl Block for Q5_K {
    const KIND: TensorType = TensorType::Q5_K;
    const GROUP: usize = 32;
    const BITS: u32 = 5;
    const ZERO: u8 = 0;
    const SCALES: RangeInclusive<i8> = 0..=63;
    const MINS: RangeInclusive<u8> = 0..=63;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::new(self.d, self.dmin);
        self.groups.read(&mut parts);
        LowBits::read(&self.low_bits, &mut parts.codes);
        HighBits::read(&self.high_bits, &mut parts.codes);
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        Self {
            d: parts.d,
            dmin: parts.dmin,
            groups: SixBitGroups::write(parts),
            high_bits: HighBits::write(&parts.codes),
            low_bits: LowBits::write(&parts.codes),
        }
    }
}
