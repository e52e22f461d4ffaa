//! Q4_K: 8 groups of 32 codes of 4 bits, each group with a scale and a min of 6 bits.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};
use super::field::Field;

type Codes = Field<4, 0, 32>;

/// A block of Q4_K.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q4_K {
    d: f16,
    dmin: f16,
    groups: SixBitGroups,
    codes: [u8; 128],
}

impl Block for Q4_K {
    const KIND: TensorType = TensorType::Q4_K;
    const GROUP: usize = 32;
    const BITS: u32 = 4;
    const ZERO: u8 = 0;
    const SCALES: RangeInclusive<i8> = 0..=63;
    const MINS: RangeInclusive<u8> = 0..=63;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::new(self.d, self.dmin);
        self.groups.read(&mut parts);
        Codes::read(&self.codes, &mut parts.codes);
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        Self {
            d: parts.d,
            dmin: parts.dmin,
            groups: SixBitGroups::write(parts),
            codes: Codes::write(&parts.codes),
        }
    }
}

/// Eight scales and eight mins. The first four of each have a byte of their own, whose two spare bits are the
/// top of one of the last four.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SixBitGroups {
    scales: [u8; 4],
    mins: [u8; 4],
    /// The rest of the last four: the scale's in the low nibble, the min's in the high one.
    nibbles: [u8; 4],
}

impl SixBitGroups {
    #[inline]
    pub fn read(&self, parts: &mut Unpacked) {
        for g in 0..4 {
            let (scale, min, nibbles) = (self.scales[g], self.mins[g], self.nibbles[g]);
            parts.scales[g] = (scale & 63).cast_signed();
            parts.scales[g + 4] = (scale >> 6 << 4 | nibbles & 15).cast_signed();
            parts.mins[g] = min & 63;
            parts.mins[g + 4] = min >> 6 << 4 | nibbles >> 4;
        }
    }

    pub fn write(parts: &Unpacked) -> Self {
        let (scales, mins) = (parts.scales.map(i8::cast_unsigned), parts.mins);
        Self {
            scales: std::array::from_fn(|g| scales[g] | scales[g + 4] >> 4 << 6),
            mins: std::array::from_fn(|g| mins[g] | mins[g + 4] >> 4 << 6),
            nibbles: std::array::from_fn(|g| scales[g + 4] & 15 | mins[g + 4] << 4),
        }
    }
}
