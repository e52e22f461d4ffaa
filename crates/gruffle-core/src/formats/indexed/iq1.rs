//! IQ1_S and IQ1_M: an entry of a grid for each 8 weights, by an index of 11 bits, and scales of 3 bits.

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Indexed, ladder, packed};
use super::codebook::{self, Codebook, Octet, Signs};

const SCALES: &[f32] = &ladder::<8>(0.125, 0.25);

/// A block of IQ1_S, with a scale and a sign for each 32 weights.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct IQ1_S {
    d: f16,
    low_indices: [u8; 32],
    /// For each group, the high 3 bits of four indices, the scale and the sign.
    groups: [[u8; 2]; 8],
}

impl Indexed for IQ1_S {
    const KIND: TensorType = TensorType::IQ1_S;
    const GROUP: usize = 32;
    const CODEBOOK: Codebook = codebook::IQ1;
    const SCALES: &'static [f32] = SCALES;

    #[inline]
    fn d(&self) -> f16 {
        self.d
    }

    #[inline]
    fn scale(&self, group: usize) -> u8 {
        self.groups[group][1] >> 4 & 7
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        let bits = u16::from_le_bytes(self.groups[index / 4]);
        let entry = usize::from(self.low_indices[index]) | usize::from(bits >> (index % 4 * 3) & 7) << 8;
        Self::CODEBOOK.entry(entry, Signs::same(u32::from(bits >> 15)))
    }
}

/// A block of IQ1_M, with a scale for each 16 weights and a sign for each 8.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct IQ1_M {
    low_indices: [u8; 32],
    /// A nibble for each index: its high 3 bits, and the sign.
    high_indices: [u8; 16],
    /// Four scales, and then a nibble of `d`.
    scales: [[u8; 2]; 4],
}

impl Indexed for IQ1_M {
    const KIND: TensorType = TensorType::IQ1_M;
    const GROUP: usize = 16;
    const CODEBOOK: Codebook = codebook::IQ1;
    const SCALES: &'static [f32] = SCALES;

    #[inline]
    fn d(&self) -> f16 {
        f16::from_bits(self.scales.iter().rev().fold(0, |bits, [_, top]| bits << 4 | u16::from(top >> 4)))
    }

    fn set_d(&mut self, d: f16) {
        for (nibble, [_, top]) in self.scales.iter_mut().enumerate() {
            *top = *top & 15 | packed::<4>(&d.to_le_bytes(), nibble) << 4;
        }
    }

    #[inline]
    fn scale(&self, group: usize) -> u8 {
        (u16::from_le_bytes(self.scales[group / 4]) >> (group % 4 * 3) & 7) as u8
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        let high = packed::<4>(&self.high_indices, index);
        let entry = usize::from(self.low_indices[index]) | usize::from(high & 7) << 8;
        Self::CODEBOOK.entry(entry, Signs::same(u32::from(high >> 3)))
    }
}
