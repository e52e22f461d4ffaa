//! Choosing where a model runs.

use std::fmt;
use std::str::FromStr;

use gruffle_core::bench::Bench;
use gruffle_cpu::Cpu;
use gruffle_gpu::device::{AMD_CAVEAT, DeviceInfo};
use gruffle_gpu::{Gpu, Platform};
use tracing::{info, warn};

use crate::memory::Wishes;
use crate::{Error, Options, Result};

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

/// A family of GPU kernels. Each GPU can run its own and those after it. Parses from the names that it displays.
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

impl Options {
    /// Whether the CPU alone would defy them.
    pub(crate) fn demand_a_gpu(&self) -> bool {
        let Wishes { gpu_layers, tensor_split, .. } = &self.wishes;
        let is_named = self.devices != [Device::Auto] || self.tiers != [Tier::Auto];
        is_named || tensor_split.is_some() || gpu_layers.is_some_and(|layers| layers > 0)
    }

    /// Opens the one device, and says which it is.
    #[doc(hidden)]
    pub fn backend(&self) -> Result<(Device, Box<dyn Bench>)> {
        if self.devices.len() > 1 {
            return Err(Error::Invalid("this runs on one device, not on several".into()));
        }
        Ok(match Gpus::new(self)?.first()?.pop() {
            Some((device, gpu)) => (device, Box::new(gpu)),
            None => (Device::Cpu, Box::new(Cpu::new(self.threads)?)),
        })
    }
}

/// Opens the GPUs that options ask for.
pub(crate) struct Gpus<'a> {
    options: &'a Options,
    /// Those that `auto` may add to its first.
    unopened: Vec<DeviceInfo>,
}

impl<'a> Gpus<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let Options { devices, tiers, .. } = options;
        let is_unnamed = |device: &Device| matches!(device, Device::Auto | Device::Cpu);
        if devices.is_empty() || (devices.len() > 1 && devices.iter().any(is_unnamed)) {
            let why = "a list of devices must name GPUs alone: the CPU takes whatever they have no room for";
            return Err(Error::Invalid(why.into()));
        }
        if ![1, devices.len()].contains(&tiers.len()) {
            let (tiers, devices) = (tiers.len(), devices.len());
            return Err(Error::Invalid(format!("{tiers} tiers need as many named devices, not {devices}")));
        }
        Ok(Self { options, unopened: Vec::new() })
    }

    /// All that are named, or the first that works. None means the CPU.
    pub fn first(&mut self) -> Result<Vec<(Device, Gpu)>> {
        let mut opened = Vec::new();
        for (&device, tier) in self.options.devices.iter().zip(self.options.tiers.iter().cycle()) {
            let named = |platform: Platform, ordinal| {
                let info = platform.device(ordinal)?;
                info.open(tier.forced()).map(|gpu| (info, gpu))
            };
            opened.extend(match (device, tier.forced()) {
                (Device::Cpu, None) => None,
                (Device::Cpu, Some(tier)) => {
                    let why = format!("the {tier} tier is of GPU kernels, but the device is the CPU");
                    return Err(Error::Invalid(why));
                }
                (Device::Auto, None) if self.options.wishes.gpu_layers == Some(0) => None,
                (Device::Auto, forced) => self.search(forced)?,
                (Device::Cuda(ordinal), _) => Some(named(Platform::Cuda, ordinal)?),
                (Device::Hip(ordinal), _) => Some(named(Platform::Hip, ordinal)?),
            });
        }
        if opened.iter().any(|(info, _)| info.platform == Platform::Hip) {
            warn!("{AMD_CAVEAT}");
        }
        Ok(opened.into_iter().map(|(info, gpu)| self.adopt(&info, gpu)).collect())
    }

    /// The working GPUs of the same make that `auto` has not yet opened.
    pub fn others(&mut self) -> Vec<(Device, Gpu)> {
        let forced = self.options.tiers[0].forced();
        let open = |info: DeviceInfo| match tested(&info, forced) {
            Ok(gpu) => Some(self.adopt(&info, gpu)),
            Err(error) => {
                info!("not using {}:{}: {error}", info.platform, info.ordinal);
                None
            }
        };
        let others = self.unopened.iter().cloned().filter_map(open).collect();
        self.unopened.clear();
        others
    }

    fn search(&mut self, forced: Option<gruffle_gpu::Tier>) -> Result<Option<(DeviceInfo, Gpu)>> {
        match (first_working_gpu(forced), forced) {
            (Ok((info, gpu)), _) => {
                self.unopened = info.platform.devices()?.split_off(info.ordinal + 1);
                Ok(Some((info, gpu)))
            }
            (Err(why), Some(tier)) => Err(Error::Device(format!("the {tier} tier needs a GPU: {why}"))),
            (Err(why), None) => {
                info!("using the CPU: {why}");
                Ok(None)
            }
        }
    }

    fn adopt(&self, info: &DeviceInfo, gpu: Gpu) -> (Device, Gpu) {
        let device = match info.platform {
            Platform::Cuda => Device::Cuda(info.ordinal),
            Platform::Hip => Device::Hip(info.ordinal),
        };
        (device, gpu.with_fusion(self.options.fusion))
    }
}

fn tested(info: &DeviceInfo, forced: Option<gruffle_gpu::Tier>) -> gruffle_core::Result<Gpu> {
    info.open(forced).and_then(|gpu| gpu.self_test().map(|()| gpu))
}

/// The first GPU that passes its test, or what is wrong with each.
fn first_working_gpu(forced: Option<gruffle_gpu::Tier>) -> std::result::Result<(DeviceInfo, Gpu), String> {
    let (mut faults, mut passed_over) = (Vec::new(), false);
    for platform in Platform::ALL {
        for info in platform.devices().inspect_err(|error| faults.push(error.to_string())).unwrap_or_default()
        {
            match tested(&info, forced) {
                Ok(gpu) => {
                    if passed_over {
                        info!("not using the first GPU: {}", faults.join("; "));
                    }
                    return Ok((info, gpu));
                }
                Err(error) => faults.push(error.to_string()),
            }
            faults.dedup();
            passed_over = true;
        }
    }
    Err(faults.join("; "))
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        // `none`, `CUDA0` and `ROCm0` are llama.cpp's spellings.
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

    fn forced(self) -> Option<gruffle_gpu::Tier> {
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
