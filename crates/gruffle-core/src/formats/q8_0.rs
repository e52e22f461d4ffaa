//! Q8_0: 32 signed bytes and a scale.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Block, Unpacked};

/// A block of Q8_0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Q8_0 {
    d: f16,
    values: [i8; 32],
}

impl Block for Q8_0 {
    const KIND: TensorType = TensorType::Q8_0;
    const GROUP: usize = 32;
    const BITS: u32 = 8;
    const ZERO: u8 = 128;
    const SCALES: RangeInclusive<i8> = 1..=1;
    const MINS: RangeInclusive<u8> = 0..=0;
    /// Some engines negate the stored bytes, which fails for -128.
    const LOWEST_CODE: u8 = 1;

    #[inline]
    fn unpack(&self) -> Unpacked {
        let mut parts = Unpacked::scaled(self.d);
        parts.codes[..32].copy_from_slice(&self.values.map(|value| value.cast_unsigned() ^ Self::ZERO));
        parts
    }

    fn pack(parts: &Unpacked) -> Self {
        Self { d: parts.d, values: std::array::from_fn(|i| (parts.codes[i] ^ Self::ZERO).cast_signed()) }
    }
}
