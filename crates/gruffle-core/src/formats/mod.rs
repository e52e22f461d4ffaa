//! The formats in which weights are stored: F32, F16, BF16 and the quantized blocks.
//!
//! A block format is one file that implements [`Block`], and one line in each of [`SUPPORTED`] and
//! [`with_block!`](crate::with_block). All else, the quantizer too, is written once for any `Block`. A format
//! with a codebook implements [`Indexed`] instead, and is listed in [`with_indexed!`](crate::with_indexed).
#![allow(non_camel_case_types)]

mod block;
mod codec;
mod field;
mod fit;
mod float;
mod indexed;
mod q1_0;
mod q2_0;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_1;
mod q4_k;
mod q5_0;
mod q5_1;
mod q5_k;
mod q6_k;
mod q8_0;
mod quantizer;
mod random;
#[cfg(test)]
mod tests;
mod tq1_0;
mod tq2_0;

pub use block::{Block, MAX_GROUPS, MAX_WEIGHTS, Unpacked};
pub use codec::{
    QuantizeError, SUPPORTED, can_quantize, check_finite, codebook, dequantize, floats, quantize,
};
pub use indexed::{
    Codebook, IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_NL, IQ4_XS, Indexed, MXFP4, NVFP4,
    Octet,
};
pub use q1_0::Q1_0;
pub use q2_0::Q2_0;
pub use q2_k::Q2_K;
pub use q3_k::Q3_K;
pub use q4_0::Q4_0;
pub use q4_1::Q4_1;
pub use q4_k::Q4_K;
pub use q5_0::Q5_0;
pub use q5_1::Q5_1;
pub use q5_k::Q5_K;
pub use q6_k::Q6_K;
pub use q8_0::Q8_0;
pub use random::random_tensor;
pub use tq1_0::TQ1_0;
pub use tq2_0::TQ2_0;
