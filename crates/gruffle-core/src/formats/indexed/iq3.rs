//! IQ3_S and IQ3_XXS: an entry of a grid for each 4 weights, their signs, and a scale of 4 bits for each 32.

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Indexed, ladder, packed};
use super::codebook::{self, Codebook, Octet, Signs};

/// A block of IQ3_S, whose indices have 9 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct IQ3_S {
    d: f16,
    low_indices: [u8; 64],
    high_indices: [u8; 8],
    signs: [u8; 32],
    scales: [u8; 4],
}

impl Indexed for IQ3_S {
    const KIND: TensorType = TensorType::IQ3_S;
    const GROUP: usize = 32;
    const CODEBOOK: Codebook = codebook::IQ3_S;
    const SCALES: &'static [f32] = &ladder::<16>(1.0, 2.0);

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
        let entry = |at: usize| {
            usize::from(self.low_indices[at]) | usize::from(packed::<1>(&self.high_indices, at)) << 8
        };
        Self::CODEBOOK.pair([entry(2 * index), entry(2 * index + 1)], Signs::each(self.signs[index]))
    }
}

/// A block of IQ3_XXS, whose indices have 8 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct IQ3_XXS {
    d: f16,
    indices: [[u8; 2]; 32],
    /// For each group, four times 7 sign bits and then the scale.
    groups: [[u8; 4]; 8],
}

impl Indexed for IQ3_XXS {
    const KIND: TensorType = TensorType::IQ3_XXS;
    const GROUP: usize = 32;
    const CODEBOOK: Codebook = codebook::IQ3_XXS;
    const SCALES: &'static [f32] = &ladder::<16>(0.25, 0.5);

    #[inline]
    fn d(&self) -> f16 {
        self.d
    }

    #[inline]
    fn scale(&self, group: usize) -> u8 {
        self.groups[group][3] >> 4
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        let signs = u32::from_le_bytes(self.groups[index / 4]) >> (index % 4 * 7);
        Self::CODEBOOK.pair(self.indices[index].map(usize::from), Signs::even(signs))
    }
}
