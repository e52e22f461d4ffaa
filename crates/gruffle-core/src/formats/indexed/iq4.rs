//! IQ4_NL and IQ4_XS: codes of 4 bits, for levels that lie closer together near zero.

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::{Indexed, ladder, packed};
use super::codebook::{self, Codebook, Octet};

/// A block of IQ4_NL: 32 codes and a scale.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct IQ4_NL {
    d: f16,
    codes: [u8; 16],
}

impl Indexed for IQ4_NL {
    const KIND: TensorType = TensorType::IQ4_NL;
    const GROUP: usize = 32;
    const CODEBOOK: Codebook = codebook::IQ4;
    const SCALES: &'static [f32] = &[1.0];

    #[inline]
    fn d(&self) -> f16 {
        self.d
    }

    #[inline]
    fn scale(&self, _: usize) -> u8 {
        0
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        Octet::from_nibbles(&self.codes[index % 2 * 8..], index >= 2)
    }
}

/// A block of IQ4_XS: 8 groups of 32 codes, each with a signed scale of 6 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct IQ4_XS {
    d: f16,
    high_scales: [u8; 2],
    low_scales: [u8; 4],
    codes: [[u8; 16]; 8],
}

impl Indexed for IQ4_XS {
    const KIND: TensorType = TensorType::IQ4_XS;
    const GROUP: usize = 32;
    const CODEBOOK: Codebook = codebook::IQ4;
    const SCALES: &'static [f32] = &ladder::<64>(-32.0, 1.0);

    #[inline]
    fn d(&self) -> f16 {
        self.d
    }

    #[inline]
    fn scale(&self, group: usize) -> u8 {
        packed::<4>(&self.low_scales, group) | packed::<2>(&self.high_scales, group) << 4
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        Octet::from_nibbles(&self.codes[index / 4][index % 2 * 8..], index % 4 >= 2)
    }
}
