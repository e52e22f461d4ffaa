//! MXFP4 and NVFP4: floats of 4 bits under scales that are floats of 8.
//!
//! The levels are doubled to make them integers, so the scales are halved. As in ggml, no scale is NaN.

use bytemuck::{Pod, Zeroable};
use gruffle_gguf::TensorType;
use half::f16;

use super::block::Indexed;
use super::codebook::{self, Codebook, Octet};

/// A block of MXFP4: 32 codes and a power of two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct MXFP4 {
    exponent: u8,
    codes: [u8; 16],
}

impl Indexed for MXFP4 {
    const KIND: TensorType = TensorType::MXFP4;
    const GROUP: usize = 32;
    const CODEBOOK: Codebook = codebook::FP4;
    const SCALES: &'static [f32] = &halved_e8m0();
    const HAS_D: bool = false;

    #[inline]
    fn d(&self) -> f16 {
        f16::ONE
    }

    #[inline]
    fn scale(&self, _: usize) -> u8 {
        self.exponent
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        Octet::from_nibbles(&self.codes[index % 2 * 8..], index >= 2)
    }
}

/// A block of NVFP4: 4 groups of 16 codes, each with a scale.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct NVFP4 {
    scales: [u8; 4],
    codes: [[u8; 8]; 4],
}

impl Indexed for NVFP4 {
    const KIND: TensorType = TensorType::NVFP4;
    const GROUP: usize = 16;
    const CODEBOOK: Codebook = codebook::FP4;
    const SCALES: &'static [f32] = &halved_e4m3();
    const HAS_D: bool = false;

    #[inline]
    fn d(&self) -> f16 {
        f16::ONE
    }

    #[inline]
    fn scale(&self, group: usize) -> u8 {
        self.scales[group]
    }

    #[inline]
    fn octet(&self, index: usize) -> Octet {
        Octet::from_nibbles(&self.codes[index / 2], index % 2 == 1)
    }
}

const fn halved_e8m0() -> [f32; 256] {
    let (mut scales, mut byte) = ([f32::MIN_POSITIVE / 4.0; 256], 1);
    while byte < 256 {
        scales[byte] = 2.0 * scales[byte - 1];
        byte += 1;
    }
    scales
}

/// Half the value of each E4M3 byte. The sign bit is ignored, and the byte that would be a positive NaN is zero.
const fn halved_e4m3() -> [f32; 256] {
    let (mut scales, mut byte) = ([0.0; 256], 0);
    while byte < 256 {
        let (exponent, fraction) = (byte >> 3 & 15, byte & 7);
        let units = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
        scales[byte] = if byte == 0x7f { 0.0 } else { units as f32 / 1024.0 };
        byte += 1;
    }
    scales
}
