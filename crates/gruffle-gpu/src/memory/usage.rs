//! The memory that a partition would take, found by running the loader's own allocation code without a device.

use gruffle_core::split::{Partition, Usage};
use gruffle_core::{Limits, Result};

use super::layout::Layout;
use crate::driver::{Address, Allocator, Fill, Memory, Purpose};
use crate::plan::FusionPlan;
use crate::target::Target;

/// The driver hands out device memory in pages of this size. An allocation of up to half a page shares one.
const DRIVER_PAGE_BYTES: usize = 2 << 20;
const ALIGNMENT: usize = 512;
/// The device's page tables take 8 bytes for each 4 KiB of pinned memory.
const PINNED_PER_TABLE_BYTE: usize = 512;

/// What the driver takes for a context, kernels and graphs, as measured on an H100. Most of it is a stack for
/// each thread that the device can hold.
pub fn driver_bytes(target: &Target) -> usize {
    (284 << 20) + target.sm_count * (2 << 20)
}

/// An allocator that only counts.
#[derive(Default)]
pub struct DryRun {
    /// The bytes that were asked for, which leaves the driver's part at zero.
    pub usage: Usage,
    /// The driver's pages that large allocations have to themselves.
    own_pages: usize,
    /// The bytes that small allocations take in shared pages.
    small_bytes: usize,
}

impl Allocator for DryRun {
    fn allocate(&mut self, purpose: Purpose, bytes: usize, _: Fill) -> Result<Address> {
        let account = match purpose {
            Purpose::Weights(_) | Purpose::CachedExperts => &mut self.usage.weights,
            Purpose::KvCache | Purpose::RecurrentState => &mut self.usage.cache,
            Purpose::Workspace(_) => &mut self.usage.working,
            Purpose::PinnedWeights(_) | Purpose::Staging(_) => &mut self.usage.pinned,
        };
        // An empty allocation still takes a byte, so that it has an address.
        let bytes = bytes.max(1);
        *account += bytes;
        match purpose.memory() {
            Memory::Pinned => {}
            Memory::Device if bytes > DRIVER_PAGE_BYTES / 2 => {
                self.own_pages += bytes.div_ceil(DRIVER_PAGE_BYTES)
            }
            Memory::Device => self.small_bytes += bytes.next_multiple_of(ALIGNMENT),
        }
        // Launchers tell a buffer from none by a null address, so this must not be zero.
        Ok(ALIGNMENT as Address)
    }
}

/// The most that loading and running a partition takes on such a device.
pub fn usage(partition: &Partition, limits: &Limits, fusion: bool, target: &Target) -> Result<Usage> {
    let plan = FusionPlan::new(partition, fusion);
    let mut dry_run = DryRun::default();
    let layout = Layout::new(&plan, limits, target, &mut dry_run)?;
    layout.weights.uploader(&plan.program)?.allocate_staging(&mut dry_run)?;

    let DryRun { usage, own_pages, small_bytes } = dry_run;
    let rounding = (own_pages + small_bytes.div_ceil(DRIVER_PAGE_BYTES)) * DRIVER_PAGE_BYTES - usage.total();
    Ok(Usage { driver: driver_bytes(target) + rounding + usage.pinned / PINNED_PER_TABLE_BYTE, ..usage })
}
