//! The flags that choose a device.

use clap::ArgAction::Set;
use gruffle::{Device, Options, Tier};

use super::input::CountOrAuto;

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// auto takes the GPUs that work; a named device never falls back. hip (AMD) has not run on hardware
    #[arg(long, value_name = "auto|cpu|cuda:N|hip:N,..", value_delimiter = ',', action = Set, default_value = "auto")]
    device: Vec<Device>,
    /// Force a tier of GPU kernels, the GPU's own or a lesser one: for all devices, or one for each
    #[arg(long, value_name = "auto|wgmma|mma|mma-turing|dp4a", value_delimiter = ',', action = Set, default_value = "auto")]
    tier: Vec<Tier>,
    /// CPU threads; -1 is one for each core
    #[arg(short, long, value_name = "N", default_value = "-1")]
    threads: CountOrAuto,
    /// Run each op as its own GPU kernel, to find a fault in a fused one
    #[arg(long)]
    no_fusion: bool,
}

impl DeviceFlags {
    pub fn options(&self) -> Options {
        let options = gruffle::unstable::with_fusion(
            Options::default().devices(self.device.clone()).tiers(self.tier.clone()),
            !self.no_fusion,
        );
        match self.threads.0 {
            Some(threads) => options.threads(threads),
            None => options,
        }
    }
}
