//! IQ2_S, IQ2_XS and IQ2_XXS: an entry of a grid for each 8 weights, their signs, and scales of 4 bits.

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Indexed, ladder, packed};
use super::codebook::{self, Codebook, Octet, Signs};

const SCALES: &[f32] = &ladder::<16>(0.125, 0.25);

/// A block of IQ2_S, whose indices have 10 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct IQ2_S {
    d: f16,
    low_indices: [u8; 32],
    signs: [u8; 32],
    high_indices: [u8; 8],
    scales: [u8; 8],
}

impl Indexed for IQ2_S {
    const KIND: TensorType = TensorType::IQ2_S;
    const GROUP: usize = 16;
    const CODEBOOK: Codebook = codebook::IQ2_S;
    const SCALES: &'static [f32] = SCALES;

    #[inline]
    fn d(&self) -> f16 {
        self.d
    }

    #[inline]
    fn scale(&self, group: usize) -> u8 {
        packed::<4>(&self.scales, group)
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        let entry =
            usize::from(self.low_indices[index]) | usize::from(packed::<2>(&self.high_indices, index)) << 8;
        Self::CODEBOOK.entry(entry, Signs::each(self.signs[index]))
    }
}

/// A block of IQ2_XS, whose indices have 9 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct IQ2_XS {
    d: f16,
    /// An index, and then 7 sign bits.
    octets: [[u8; 2]; 32],
    scales: [u8; 8],
}

impl Indexed for IQ2_XS {
    const KIND: TensorType = TensorType::IQ2_XS;
    const GROUP: usize = 16;
    const CODEBOOK: Codebook = codebook::IQ2_XS;
    const SCALES: &'static [f32] = SCALES;

    #[inline]
    fn d(&self) -> f16 {
        self.d
    }

    #[inline]
    fn scale(&self, group: usize) -> u8 {
        packed::<4>(&self.scales, group)
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        let bits = u16::from_le_bytes(self.octets[index]);
        Self::CODEBOOK.entry(usize::from(bits & 511), Signs::even(u32::from(bits >> 9)))
    }
}

/// A block of IQ2_XXS, whose indices have 8 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct IQ2_XXS {
    d: f16,
    /// For each group, four indices; then four times 7 sign bits, and the scale.
    groups: [[[u8; 4]; 2]; 8],
}

impl Indexed for IQ2_XXS {
    const KIND: TensorType = TensorType::IQ2_XXS;
    const GROUP: usize = 32;
    const CODEBOOK: Codebook = codebook::IQ2_XXS;
    const SCALES: &'static [f32] = SCALES;

    #[inline]
    fn d(&self) -> f16 {
        self.d
    }

    #[inline]
    fn scale(&self, group: usize) -> u8 {
        self.groups[group][1][3] >> 4
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        let [indices, signs] = &self.groups[index / 4];
        let signs = u32::from_le_bytes(*signs) >> (index % 4 * 7);
        Self::CODEBOOK.entry(indices[index % 4].into(), Signs::even(signs))
    }
}
