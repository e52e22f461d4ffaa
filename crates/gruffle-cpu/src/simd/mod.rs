//! The few vector operations that kernels are written in, once for each instruction set.
//!
//! A vector has sixteen lanes of 32 bits everywhere: one register of AVX-512, two of AVX2 or four of NEON.
//! So weights have one layout, and each kernel one source.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod kernels;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod vector;

pub use kernels::Kernels;
pub(crate) use kernels::with_simd;
pub(crate) use vector::vectorised;
pub use vector::{ByteLine, LANES, Line, Simd};
