//! The names of devices and of tiers of GPU kernels.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// Where a model runs. Parses from `auto`, `cpu`, `cuda:N` and `hip:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU that passes a self-test, NVIDIA's before AMD's, and further ones if the model needs them.
    /// Without one, logs the reason and takes the CPU.
    #[default]
    Auto,
    /// The host's processor.
    Cpu,
    /// The NVIDIA GPU with this ordinal. If it does not work, that is an error.
    Cuda(usize),
    /// The AMD GPU with this ordinal. If it does not work, that is an error.
    ///
    /// AMD support has not run on hardware: it is only compiled and emulated.
    Hip(usize),
}

/// A family of GPU kernels. Each GPU can run its own tier and the tiers after it. Parses from the names that it
/// displays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// `auto`: the best for the GPU.
    #[default]
    Auto,
    /// `wgmma`, for Hopper.
    Wgmma,
    /// `mma`, for Ampere, Ada and Blackwell.
    Mma,
    /// `mma-turing`, for Turing with tensor cores.
    MmaTuring,
    /// `dp4a`, for the rest.
    Dp4a,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        // The names `none`, `CUDA0` and `ROCm0` are llama.cpp's spellings.
        let (kind, rest) = name.split_at(name.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(name.len()));
        let ordinal = if rest.is_empty() { Ok(0) } else { rest.strip_prefix(':').unwrap_or(rest).parse() };
        match (kind, ordinal) {
            ("auto", _) if rest.is_empty() => Ok(Self::Auto),
            ("cpu" | "none", _) if rest.is_empty() => Ok(Self::Cpu),
            ("cuda", Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
            ("hip" | "rocm", Ok(ordinal)) => Ok(Self::Hip(ordinal)),
            _ => Err(Error::Invalid(format!("`{text}` is not a device: use auto, cpu, cuda:N or hip:N"))),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
            Self::Hip(ordinal) => f.pad(&format!("hip:{ordinal}")),
        }
    }
}

impl Tier {
    const ALL: [Self; 5] = [Self::Auto, Self::Wgmma, Self::Mma, Self::MmaTuring, Self::Dp4a];

    /// The back end's tier, or `None` if the back end chooses.
    pub(crate) fn forced(self) -> Option<gruffle_gpu::Tier> {
        match self {
            Self::Auto => None,
            Self::Wgmma => Some(gruffle_gpu::Tier::Wgmma),
            Self::Mma => Some(gruffle_gpu::Tier::Mma),
            Self::MmaTuring => Some(gruffle_gpu::Tier::MmaTuring),
            Self::Dp4a => Some(gruffle_gpu::Tier::Dp4a),
        }
    }
}

impl FromStr for Tier {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|tier| tier.to_string().eq_ignore_ascii_case(text.trim())).ok_or_else(
            || Error::Invalid(format!("`{text}` is not a tier: use auto, wgmma, mma, mma-turing or dp4a")),
        )
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.forced() {
            Some(tier) => tier.fmt(f),
            None => f.pad("auto"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse() {
        for device in [Device::Auto, Device::Cpu, Device::Cuda(3), Device::Hip(1)] {
            assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
        }
        assert_eq!("CUDA1".parse::<Device>().unwrap(), Device::Cuda(1));
        assert_eq!("ROCm0".parse::<Device>().unwrap(), Device::Hip(0));
        let tiers = ["auto", "wgmma", "mma", "mma-turing", " DP4A"].map(|name| name.parse::<Tier>().unwrap());
        assert_eq!(tiers, Tier::ALL);
    }

    #[test]
    fn other_names_are_refused_with_the_cause() {
        for (name, cause) in [
            ("hip:", "`hip:`"),
            ("cpu:1", "`cpu:1`"),
            ("cuda:0,cuda:1", "`cuda:0,cuda:1`"),
            ("cuda:x", "`cuda:x`"),
        ] {
            assert!(name.parse::<Device>().unwrap_err().to_string().contains(cause), "{name}");
        }
    }
}
