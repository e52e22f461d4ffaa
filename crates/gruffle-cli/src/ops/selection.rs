//! The flags that `ops test` and `ops perf` share.

use anyhow::{Result, bail};
use gruffle_core::bench::Bench;
use gruffle_suite as suite;
use tracing::info;

use crate::common::device::DeviceFlags;

/// llama.cpp's name for the scan. `ops perf` then times its grid of lengths and sequence counts.
pub const SCAN_GRID: &str = "ssm_scan";

/// Which cases to run, and where.
#[derive(clap::Args)]
pub struct Selection {
    /// Only this op, such as matmul, attention, scan or layer. `ops perf` also takes `ssm_scan` for a grid of scans, and `read` for the bandwidth of the CPU's memory
    #[arg(long, value_name = "NAME", value_parser = parse_op)]
    pub op: Option<&'static str>,
    /// Only the cases whose names hold this text, in either letter case
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Selection {
    /// Keeps the cases that the flags select. `name` gives a case's op and description.
    ///
    /// Selecting nothing is an error, since it would look like success.
    pub fn choose<T>(&self, mut cases: Vec<T>, name: impl Fn(&T) -> (&str, &str)) -> Result<Vec<T>> {
        let filter = self.filter.as_deref().unwrap_or_default();
        cases.retain(|case| {
            let (op, description) = name(case);
            self.op.is_none_or(|wanted| wanted == op || (wanted, op) == (SCAN_GRID, "scan"))
                && format!("{op}: {description}").to_lowercase().contains(&filter.to_lowercase())
        });
        match (cases.is_empty(), self.op) {
            (false, _) => Ok(cases),
            (true, Some(op)) if filter.is_empty() => bail!("{op} has no case of these sizes"),
            (true, Some(op)) => bail!("no case of {op} has `{filter}` in its name"),
            (true, None) => bail!("no case has `{filter}` in its name"),
        }
    }

    pub fn backend(&self) -> Result<Box<dyn Bench>> {
        let backend = gruffle::unstable::open_backend(&self.device.options())?;
        info!("on {}", backend.describe());
        Ok(backend)
    }
}

fn parse_op(name: &str) -> Result<&'static str> {
    match suite::OPS
        .iter()
        .chain(&[SCAN_GRID, suite::Benchmark::READ])
        .find(|op| op.eq_ignore_ascii_case(name))
    {
        Some(op) => Ok(op),
        None => bail!("the op {name} is not supported: this version has {}", suite::OPS.join(", ")),
    }
}
