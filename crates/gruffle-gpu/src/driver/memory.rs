//! Memory on the device, and host memory that the device can reach.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use gruffle_core::{Error, Result};

use super::{Context, call, check};

/// A pointer, as kernels see it. Zero is null.
pub type Address = u64;

/// Device memory.
pub struct Buffer {
    context: Arc<Context>,
    address: Address,
    bytes: usize,
}

impl Buffer {
    pub fn new(context: &Arc<Context>, purpose: &str, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the context is current. The driver refuses a size of zero.
        context.with(|| match unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(Error::OutOfMemory { device: context.name.clone(), purpose: purpose.into(), bytes })
            }
            status => check("cuMemAlloc", status),
        })?;
        Ok(Self { context: context.clone(), address, bytes })
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's only owner, and the driver waits for work that uses it.
        self.context.release(|| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}

/// Page-locked host memory, which starts as zeros. Kernels reach it at the same address.
pub struct Pinned {
    context: Arc<Context>,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it owns its bytes, as a `Vec` does.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(context: &Arc<Context>, purpose: &str, bytes: usize) -> Result<Self> {
        let mut start = std::ptr::null_mut();
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the context is current.
        context.with(|| match unsafe { sys::cuMemHostAlloc(&mut start, bytes.max(1), flags) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(Error::OutOfMemory { device: "the host".into(), purpose: purpose.into(), bytes })
            }
            status => check("cuMemHostAlloc", status),
        })?;
        // SAFETY: that many bytes were just allocated.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(Self { context: context.clone(), start: start.cast(), bytes })
    }

    pub fn address(&self) -> Address {
        self.start as Address
    }

    /// The bytes. Whoever gave their address to the device has waited for it, as [`super::Stream`] demands.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: they are allocated, initialised and borrowed with `self`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's only owner, and the driver waits for work that uses it.
        self.context.release(|| unsafe { call!(cuMemFreeHost(self.start.cast())) });
    }
}
