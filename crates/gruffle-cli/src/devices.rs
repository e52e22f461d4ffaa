//! `gruffle devices`

use std::io::{self, Write};

use anyhow::Result;
use gruffle::{Device, Options};
use gruffle_gpu::{DeviceInfo, Gpu};
use serde::Serialize;

use crate::common::output::{Format, print_json};

#[derive(clap::Args)]
pub struct Args {
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Serialize)]
struct Report {
    cpu: String,
    gpus: Vec<Entry>,
    /// Why no GPU could be listed.
    driver_error: Option<String>,
}

#[derive(Serialize)]
struct Entry {
    device: String,
    name: String,
    compute_capability: String,
    memory_bytes: usize,
    multiprocessors: usize,
    tier: Option<String>,
    reason: String,
    compiler: Option<String>,
    works: bool,
    error: Option<String>,
}

impl Entry {
    fn test(info: DeviceInfo) -> Self {
        let gpu = Gpu::open(info.ordinal);
        let compiler = gpu.as_ref().ok().map(|gpu| gpu.compiler().describe());
        let error = gpu.and_then(|gpu| gpu.self_test()).err().map(|error| error.to_string());
        let (major, minor) = info.compute_capability;
        Self {
            device: Device::Cuda(info.ordinal).to_string(),
            name: info.name,
            compute_capability: format!("{major}.{minor}"),
            memory_bytes: info.memory,
            multiprocessors: info.multiprocessors,
            tier: info.tier.map(|tier| tier.to_string()),
            reason: info.reason,
            compiler,
            works: error.is_none(),
            error,
        }
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let (memory, count) = (self.memory_bytes >> 20, self.multiprocessors);
        writeln!(out, "{}: {}, {memory} MiB, {count} multiprocessors", self.device, self.name)?;
        writeln!(out, "  tier: {}, since {}", self.tier.as_deref().unwrap_or("none"), self.reason)?;
        if self.tier.is_some() {
            writeln!(out, "  compiler: {}", self.compiler.as_deref().unwrap_or("none"))?;
            match &self.error {
                None => writeln!(out, "  test: a quantized matmul agrees with the reference")?,
                Some(error) => writeln!(out, "  test: failed: {error}")?,
            }
        }
        Ok(())
    }
}

pub fn run(args: Args) -> Result<()> {
    let (gpus, driver_error) = match gruffle_gpu::devices() {
        Ok(devices) => (devices.into_iter().map(Entry::test).collect(), None),
        Err(error) => (Vec::new(), Some(error.to_string())),
    };
    let report =
        Report { cpu: Options::default().device(Device::Cpu).backend()?.1.describe(), gpus, driver_error };
    if args.output == Format::Json {
        return print_json(&report);
    }
    let mut out = io::stdout().lock();
    writeln!(out, "cpu: {}", report.cpu)?;
    report.gpus.iter().try_for_each(|gpu| gpu.print(&mut out))?;
    if let Some(error) = report.driver_error {
        writeln!(out, "no GPU: {error}")?;
    }
    Ok(())
}
