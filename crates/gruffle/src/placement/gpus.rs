//! Finding and opening the GPUs that the options ask for.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use gruffle_core::Backend;
use gruffle_core::bench::Bench;
use gruffle_cpu::Cpu;
use gruffle_gpu::device::{AMD_CAVEAT, Absence, DeviceInfo};
use gruffle_gpu::target::{MemoryKind, Properties};
use gruffle_gpu::{Gpu, Platform};
use tracing::{info, warn};

use crate::error::{Error, Result};
use crate::options::{Device, Options};

/// A self-test that lasts longer than this is compiling its kernels.
const CACHED_SELF_TEST: Duration = Duration::from_millis(200);

static PASSED: Passed = Passed(Mutex::new(BTreeSet::new()));

/// The GPUs that have passed their self-test, each with the settings that chose its kernels.
#[derive(Default)]
struct Passed(Mutex<BTreeSet<String>>);

impl Passed {
    /// A test for a later model would take memory beside the loaded ones, which may fill a cap.
    fn test_once(
        &self,
        gpu: String,
        test: impl FnOnce() -> gruffle_core::Result<()>,
    ) -> gruffle_core::Result<()> {
        // A test that panics has added nothing to the set.
        let mut passed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !passed.contains(&gpu) {
            test()?;
            passed.insert(gpu);
        }
        Ok(())
    }
}

fn self_test(gpu: &Gpu, fusion: bool) -> gruffle_core::Result<()> {
    let setup = format!("{}, {}, fusion: {fusion}", gpu.describe(), gpu.compiler().describe());
    PASSED.test_once(setup, || gpu.self_test())
}

/// Opens the one device that the options name, for work that needs no model.
pub fn open_backend(options: &Options) -> Result<Box<dyn Bench>> {
    if options.devices.len() > 1 {
        return Err(Error::Invalid("this runs on one device, not on several".into()));
    }
    Ok(match GpuSearch::new(options)?.first()?.pop() {
        Some(open) => Box::new(open.gpu),
        None => Box::new(Cpu::new(options.threads)?),
    })
}

pub struct OpenGpu {
    pub device: Device,
    pub properties: Properties,
    pub gpu: Gpu,
    /// It is read before any self-test takes memory, so that a plan does not depend on when that test ends.
    pub capacity: usize,
}

impl OpenGpu {
    fn new(
        info: &DeviceInfo,
        forced: Option<gruffle_gpu::Tier>,
        options: &Options,
    ) -> gruffle_core::Result<Self> {
        let device = match info.platform {
            Platform::Cuda => Device::Cuda(info.ordinal),
            Platform::Hip => Device::Hip(info.ordinal),
        };
        let gpu = info.open(forced)?.with_fusion(options.fusion);
        Ok(Self { device, properties: info.properties.clone(), capacity: gpu.capacity()?, gpu })
    }
}

/// Opens the GPUs that options ask for.
pub struct GpuSearch<'a> {
    options: &'a Options,
    /// The GPUs that `auto` may add to its first.
    unopened: Vec<DeviceInfo>,
    /// Whether `auto` may take a GPU whose self-test has yet to end.
    is_hasty: bool,
    pending_test: Option<Receiver<gruffle_core::Result<()>>>,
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
        Ok(Self { options, unopened: Vec::new(), is_hasty: false, pending_test: None })
    }

    /// Loads with a search that does not wait for a self-test to compile, so that a first start compiles the model's
    /// kernels meanwhile. If that test then fails, all is loaded again with a search that waits.
    pub fn hastily<T>(options: &'a Options, load: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        // The test's memory comes on top of the model's, and a plan may fill a cap to the last MiB.
        let is_hasty = options.overrides.gpu_memory.is_none() && options.overrides.gpu_margin.is_none();
        let mut search = Self { is_hasty, ..Self::new(options)? };
        let loaded = load(&mut search);
        let verdict = search.pending_test.map(|test| test.recv().expect("the self-test sends a verdict"));
        let Some(Err(error)) = verdict else { return loaded };
        info!("loading again: {error}");
        drop(loaded);
        load(&mut Self::new(options)?)
    }

    /// Opens all GPUs that are named, or else the first that works. An empty list means the CPU.
    pub fn first(&mut self) -> Result<Vec<OpenGpu>> {
        let mut opened = Vec::new();
        for (&device, tier) in self.options.devices.iter().zip(self.options.tiers.iter().cycle()) {
            let options = self.options;
            let named = |platform: Platform, ordinal| {
                OpenGpu::new(&platform.device(ordinal)?, tier.forced(), options)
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
        if opened.iter().any(|open| matches!(open.device, Device::Hip(_))) {
            warn!("{AMD_CAVEAT}");
        }
        Ok(opened)
    }

    /// Opens the remaining GPUs of the same make that work, for when `auto`'s first is not enough.
    pub fn others(&mut self) -> Vec<OpenGpu> {
        let forced = self.options.tiers[0].forced();
        let open = |info: DeviceInfo| {
            let tested = OpenGpu::new(&info, forced, self.options)
                .and_then(|open| self_test(&open.gpu, self.options.fusion).map(|()| open));
            tested.inspect_err(|error| warn!("not using {}:{}: {error}", info.platform, info.ordinal)).ok()
        };
        self.unopened.drain(..).filter_map(open).collect()
    }

    /// Opens the first GPU that has not failed its self-test. Passing over any is a warning, since all else is slower.
    fn search(&mut self, forced: Option<gruffle_gpu::Tier>) -> Result<Option<OpenGpu>> {
        let (mut candidates, mut faults, mut absences) = (Vec::new(), Vec::new(), Vec::new());
        for platform in Platform::ALL {
            match platform.survey() {
                Ok(Ok(devices)) => candidates.extend(devices),
                Ok(Err(Absence(why))) => absences.push(why.to_owned()),
                Err(error) => faults.push((platform, error.to_string())),
            }
        }
        candidates.sort_by_key(is_integrated);
        let mut passed_over = Vec::new();
        for (index, info) in candidates.iter().enumerate() {
            match OpenGpu::new(info, forced, self.options)
                .and_then(|open| self.test(&open.gpu).map(|()| open))
            {
                Ok(open) => {
                    // A fault of AMD's runtime takes nothing from one of NVIDIA's GPUs.
                    faults.retain(|&(platform, _)| platform == Platform::Cuda);
                    passed_over.extend(faults.into_iter().map(|(_, why)| why));
                    if !passed_over.is_empty() {
                        warn!("not using the first GPU: {}", passed_over.join("; "));
                    }
                    let is_alike = |other: &&DeviceInfo| {
                        other.platform == info.platform && is_integrated(other) == is_integrated(info)
                    };
                    self.unopened = candidates[index + 1..].iter().filter(is_alike).cloned().collect();
                    return Ok(Some(open));
                }
                Err(error) => passed_over.push(error.to_string()),
            }
            passed_over.dedup();
        }
        passed_over.extend(faults.into_iter().map(|(_, why)| why));
        let why = if passed_over.is_empty() { &absences } else { &passed_over }.join("; ");
        match forced {
            Some(tier) => return Err(Error::Device(format!("the {tier} tier needs a GPU: {why}"))),
            None if passed_over.is_empty() => info!("using the CPU: {why}"),
            None => warn!("using the CPU, which is far slower: {why}"),
        }
        Ok(None)
    }

    /// Runs a GPU's self-test, or in a hasty search leaves a slow one pending.
    fn test(&mut self, gpu: &Gpu) -> gruffle_core::Result<()> {
        let fusion = self.options.fusion;
        if !self.is_hasty {
            return self_test(gpu, fusion);
        }
        let (gpu, (sender, test)) = (gpu.clone(), mpsc::channel());
        thread::spawn(move || {
            let verdict = self_test(&gpu, fusion);
            // A program may exit once it has the verdict, so this thread must be done with the driver by then.
            drop(gpu);
            sender.send(verdict)
        });
        test.recv_timeout(CACHED_SELF_TEST).unwrap_or_else(|_| {
            self.pending_test = Some(test);
            Ok(())
        })
    }
}

/// Built-in graphics are far slower than a card, so `auto` takes them only where no card works.
fn is_integrated(info: &DeviceInfo) -> bool {
    info.properties.memory_kind == MemoryKind::Unified
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_tested_until_it_has_passed() {
        let passed = Passed::default();
        let is_taken = |gpu: &str, works: bool| {
            let verdict = if works { Ok(()) } else { Err(gruffle_core::Error::Device("wrong".into())) };
            passed.test_once(gpu.into(), || verdict).is_ok()
        };
        assert_eq!([false, false, true, false].map(|works| is_taken("a", works)), [false, false, true, true]);
        assert!(!is_taken("b", false));
        assert!(std::panic::catch_unwind(|| passed.test_once("b".into(), || panic!("a fault"))).is_err());
        assert_eq!([false, true].map(|works| is_taken("b", works)), [false, true]);
    }
}
