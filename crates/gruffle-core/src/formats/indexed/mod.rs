//! The formats whose codes are indices into a codebook. gruffle reads them, but does not write them.

mod block;
mod codebook;
mod fp4;
mod iq1;
mod iq2;
mod iq3;
mod iq4;

pub use block::Indexed;
pub(super) use block::dequantize;
pub use codebook::{Codebook, Octet};
pub use fp4::{MXFP4, NVFP4};
pub use iq1::{IQ1_M, IQ1_S};
pub use iq2::{IQ2_S, IQ2_XS, IQ2_XXS};
pub use iq3::{IQ3_S, IQ3_XXS};
pub use iq4::{IQ4_NL, IQ4_XS};
