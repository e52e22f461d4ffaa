//! Q2_K: 16 groups of 16 codes of 2 bits, each group with a scale and a min of 4 bits.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};
use super::field::Field;

type Codes = Field<2, 0, 32>;

/// A block of Q2_K.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q2_K {
    /// The scale in the low nibble, the min in the high one.
    groups: [u8; 16],
    codes: [u8; 64],
    d: f16,
    dmin: f16,
}

impl Block for Q2_K {
    const KIND: TensorType = TensorType::Q2_K;
    const GROUP: usize = 16;
    const BITS: u32 = 2;
    const ZERO: u8 = 0;
    const SCALES: RangeInclusive<i8> = 0..=15;
    const MINS: RangeInclusive<u8> = 0..=15;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::new(self.d, self.dmin);
        parts.scales = self.groups.map(|byte| (byte & 15).cast_signed());
        parts.mins = self.groups.map(|byte| byte >> 4);
        Codes::read(&self.codes, &mut parts.codes);
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        let groups = std::array::from_fn(|g| parts.scales[g].cast_unsigned() | parts.mins[g] << 4);
        Self { groups, codes: Codes::write(&parts.codes), d: parts.d, dmin: parts.dmin }
    }
}
