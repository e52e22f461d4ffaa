//! The memory that a share would take, found by laying it out without a device.

use gruffle_core::split::{Partition, Usage};
use gruffle_core::{Limits, Result};

use crate::layout::{CACHE_PURPOSES, Layout};
use crate::plan::Plan;
use crate::resources::Fill;
use crate::target::Target;
use crate::weights::staging_bytes;

/// The driver hands out device memory in pages. An allocation of up to half a page shares one with others.
const PAGE_BYTES: usize = 2 << 20;
const ALIGNMENT: usize = 512;
/// The device's page tables take 8 bytes for each 4 KiB of pinned memory.
const PINNED_PER_TABLE_BYTE: usize = 512;

/// What the driver takes for a context, kernels and graphs, as measured on an H100. Most of it is a stack for
/// each thread that the device can hold.
pub fn driver_bytes(target: &Target) -> usize {
    (284 << 20) + target.multiprocessors * (2 << 20)
}

/// The most that loading and running a share takes on such a device.
pub fn usage(share: &Partition, limits: &Limits, fusion: bool, target: &Target) -> Result<Usage> {
    let (mut usage, mut own_pages, mut shared_bytes) = (Usage::default(), 0, 0);
    Layout::new(&Plan::new(share, fusion), limits, target, &mut |purpose, bytes, fill| {
        *match fill {
            Fill::Pinned => &mut usage.pinned,
            Fill::Later => &mut usage.weights,
            _ if CACHE_PURPOSES.contains(&purpose) => &mut usage.cache,
            _ => &mut usage.working,
        } += bytes;
        match fill {
            Fill::Pinned => {}
            _ if bytes > PAGE_BYTES / 2 => own_pages += bytes.div_ceil(PAGE_BYTES),
            _ => shared_bytes += bytes.max(1).next_multiple_of(ALIGNMENT),
        }
        Ok(ALIGNMENT as u64)
    })?;
    let rounding = (own_pages + shared_bytes.div_ceil(PAGE_BYTES)) * PAGE_BYTES - usage.total();
    usage.driver = driver_bytes(target) + rounding + usage.pinned / PINNED_PER_TABLE_BYTE;
    usage.working += staging_bytes(usage.weights + usage.pinned);
    Ok(usage)
}
