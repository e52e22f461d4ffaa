//! The flags that choose a device.

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use gruffle::{Device, Options};

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// auto takes the GPU if one works; a named device never falls back
    #[arg(long, value_name = "auto|cpu|cuda:N", default_value_t)]
    device: Device,
    /// Force a tier of GPU kernels
    #[arg(long, value_name = "auto|wgmma", default_value = "auto", value_parser = parse_tier)]
    tier: Tier,
    /// CPU threads [default: one for each core]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Run each op as its own GPU kernel, to find a fault in a fused one
    #[arg(long)]
    no_fusion: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tier {
    Auto,
    Wgmma,
}

impl DeviceFlags {
    pub fn options(&self) -> Result<Options> {
        let options = Options::default().device(self.device()?).fusion(!self.no_fusion);
        Ok(match self.threads {
            Some(threads) => options.threads(threads.get()),
            None => options,
        })
    }

    /// A forced tier asks for a GPU, so it never falls back either.
    pub fn device(&self) -> Result<Device> {
        match (self.device, self.tier) {
            (Device::Cpu, Tier::Wgmma) => bail!("--tier chooses GPU kernels, but the device is the CPU"),
            (Device::Auto, Tier::Wgmma) => Ok(Device::Cuda(0)),
            (device, _) => Ok(device),
        }
    }
}

fn parse_tier(name: &str) -> Result<Tier> {
    match name {
        "auto" => Ok(Tier::Auto),
        "wgmma" => Ok(Tier::Wgmma),
        "mma" | "mma-turing" | "dp4a" => {
            bail!("the {name} tier is not supported: this version has wgmma alone")
        }
        _ => bail!("there is no such tier: use auto or wgmma"),
    }
}
