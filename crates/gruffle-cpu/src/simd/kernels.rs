//! Choosing an instruction set at run time.

#[cfg(target_arch = "aarch64")]
use super::neon;
use super::portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

/// The choice of an instruction set, at run time.
#[derive(Clone, Copy, Debug)]
pub enum Kernels {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable(portable::Portable),
}

/// Evaluates an expression with a name bound to the [`Simd`] in a [`Kernels`].
macro_rules! with_simd {
    ($kernels:expr, $simd:ident => $body:expr) => {
        match $kernels {
            #[cfg(target_arch = "x86_64")]
            Kernels::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Kernels::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            Kernels::Neon($simd) => $body,
            Kernels::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

impl Kernels {
    /// The instruction sets that this processor has, the fastest first.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::Portable(portable::Portable)),
        ];
        detected.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }
}
