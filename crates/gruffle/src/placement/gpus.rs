//! Finding and opening the GPUs that the options ask for.

use gruffle_core::bench::Bench;
use gruffle_cpu::Cpu;
use gruffle_gpu::device::{AMD_CAVEAT, DeviceInfo};
use gruffle_gpu::{Gpu, Platform};
use tracing::{info, warn};

use crate::error::{Error, Result};
use crate::options::{Device, Options};

/// Opens the one device that the options name, for work that needs no model.
pub fn open_backend(options: &Options) -> Result<Box<dyn Bench>> {
    if options.devices.len() > 1 {
        return Err(Error::Invalid("this runs on one device, not on several".into()));
    }
    Ok(match GpuSearch::new(options)?.first()?.pop() {
        Some((_, gpu)) => Box::new(gpu),
        None => Box::new(Cpu::new(options.threads)?),
    })
}

/// Opens the GPUs that options ask for.
pub struct GpuSearch<'a> {
    options: &'a Options,
    /// The GPUs that `auto` may add to its first.
    unopened: Vec<DeviceInfo>,
}

impl<'a> GpuSearch<'a> {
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

    /// Opens all GPUs that are named, or else the first that works. An empty list means the CPU.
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
                (Device::Auto, None) if self.options.overrides.gpu_layers == Some(0) => None,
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

    /// Opens the remaining GPUs of the same make that work, for when `auto`'s first is not enough.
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

/// Opens the first GPU that passes its self-test, or else says what is wrong with each.
fn first_working_gpu(forced: Option<gruffle_gpu::Tier>) -> std::result::Result<(DeviceInfo, Gpu), String> {
    let mut faults = Vec::new();
    let mut passed_over = false;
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
