//! Tiers, and the capabilities that each stands for.

use std::fmt;

/// The set of instructions that a GPU's kernels are made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// Hopper's wgmma and TMA, on f16 activations.
    Wgmma,
    /// The int8 `mma.sync` and `cp.async` of Ampere and later.
    Mma,
    /// Turing's smaller int8 `mma.sync`.
    MmaTuring,
    /// Dot products of four bytes, without tensor cores.
    Dp4a,
}

/// What a target's kernels may use. Outside `kernels/arch/`, code asks for a capability and never for a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Whether `mma.sync` runs on tensor cores.
    pub tensor_cores: bool,
    /// Whether `cp.async` copies to shared memory without passing through registers.
    pub cp_async: bool,
    /// Whether the TMA does bulk copies to shared memory.
    pub tma: bool,
    /// Whether warpgroups issue asynchronous wgmma instructions.
    pub wgmma: bool,
    /// Whether programmatic dependent launch (PDL) lets a kernel start before the one ahead of it has ended.
    pub pdl: bool,
    /// Whether quantized weights are widened to meet f16 activations. Otherwise activations are rounded to int8.
    pub f16_activations: bool,
}

impl Tier {
    /// What every GPU of the tier has.
    pub(super) const fn capabilities(self) -> Capabilities {
        let is_hopper = matches!(self, Self::Wgmma);
        Capabilities {
            tensor_cores: !matches!(self, Self::Dp4a),
            cp_async: matches!(self, Self::Wgmma | Self::Mma),
            tma: is_hopper,
            wgmma: is_hopper,
            pdl: is_hopper,
            f16_activations: is_hopper,
        }
    }

    /// The shared memory that a block may have on every GPU of the tier.
    pub(super) const fn shared_bytes(self) -> usize {
        match self {
            Self::Wgmma => 227 << 10,
            Self::Mma => 99 << 10,
            Self::MmaTuring => 64 << 10,
            Self::Dp4a => 48 << 10,
        }
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Wgmma => "wgmma",
            Self::Mma => "mma",
            Self::MmaTuring => "mma-turing",
            Self::Dp4a => "dp4a",
        })
    }
}
