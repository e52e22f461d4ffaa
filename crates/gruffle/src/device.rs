//! Choosing where a model runs.

use std::fmt;
use std::str::FromStr;

use gruffle_core::Backend;
use gruffle_cpu::Cpu;
use gruffle_gpu::Gpu;
use tracing::info;

use crate::{Error, Options, Result};

/// Where a model runs. Parses from `auto`, `cpu` and `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU that works. Without one, logs the reason and takes the CPU.
    #[default]
    Auto,
    /// The host's processor.
    Cpu,
    /// The NVIDIA GPU with this ordinal. If it does not work, that is an error.
    Cuda(usize),
}

impl Options {
    /// Opens the device, and says which it is.
    #[doc(hidden)]
    pub fn backend(&self) -> Result<(Device, Box<dyn Backend>)> {
        let on_gpu = |ordinal, gpu: Gpu| (Device::Cuda(ordinal), Box::new(gpu.with_fusion(self.fusion)) as _);
        match self.device {
            Device::Cuda(ordinal) => return Ok(on_gpu(ordinal, Gpu::open(ordinal)?)),
            Device::Auto => match first_working_gpu() {
                Ok((ordinal, gpu)) => return Ok(on_gpu(ordinal, gpu)),
                Err(why) => info!("using the CPU: {why}"),
            },
            Device::Cpu => {}
        }
        Ok((Device::Cpu, Box::new(Cpu::new(self.threads)?)))
    }
}

/// The first GPU that passes its test, or what is wrong with each.
fn first_working_gpu() -> std::result::Result<(usize, Gpu), String> {
    let mut faults = Vec::new();
    for device in gruffle_gpu::devices().map_err(|error| error.to_string())? {
        match Gpu::open(device.ordinal).and_then(|gpu| gpu.self_test().map(|()| gpu)) {
            Ok(gpu) => return Ok((device.ordinal, gpu)),
            Err(error) => faults.push(error.to_string()),
        }
    }
    faults.dedup();
    Err(if faults.is_empty() { "the NVIDIA driver lists no GPU".into() } else { faults.join("; ") })
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        if name.contains(',') {
            return Err(Error::Unsupported("a model cannot be split over several devices: name one".into()));
        }
        if name.starts_with("hip") || name.starts_with("rocm") {
            return Err(Error::Unsupported("AMD GPUs (HIP) are not supported: use cpu or cuda:N".into()));
        }
        // `none` and `CUDA0` are llama.cpp's spellings.
        let ordinal = name.strip_prefix("cuda").map(|rest| rest.strip_prefix(':').unwrap_or(rest).parse());
        match (name.as_str(), ordinal) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu" | "none", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            _ => Err(Error::Invalid(format!("`{text}` is not a device: use auto, cpu or cuda:N"))),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse() {
        for device in [Device::Auto, Device::Cpu, Device::Cuda(3)] {
            assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
        }
        assert_eq!("CUDA1".parse::<Device>().unwrap(), Device::Cuda(1));
    }

    #[test]
    fn other_names_are_refused_with_the_cause() {
        for (name, cause) in [("hip:0", "HIP"), ("cuda:0,cuda:1", "several"), ("cuda:x", "`cuda:x`")] {
            assert!(name.parse::<Device>().unwrap_err().to_string().contains(cause), "{name}");
        }
    }
}
