//! Memory on the device, and host memory that the device can reach.

use std::sync::Arc;

use gruffle_core::{Error, Result};

use super::{Context, Memory, Object, release};

/// A pointer, as kernels see it. Zero is null.
pub type Address = u64;

/// What an error calls the place that has no more pinned memory.
pub const HOST: &str = "the host";

/// An allocation.
pub struct Buffer {
    context: Arc<Context>,
    memory: Memory,
    address: Address,
    bytes: usize,
}

impl Buffer {
    pub fn new(context: &Arc<Context>, purpose: &str, bytes: usize) -> Result<Self> {
        Self::allocate(context, Memory::Device, purpose, bytes)
    }

    pub fn allocate(context: &Arc<Context>, memory: Memory, purpose: &str, bytes: usize) -> Result<Self> {
        let address = context.allocate(memory, bytes.max(1))?.ok_or_else(|| {
            let device = if memory == Memory::Device { context.name() } else { HOST };
            Error::OutOfMemory { device: device.into(), purpose: purpose.into(), bytes }
        })?;
        Ok(Self { context: context.clone(), memory, address, bytes })
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn is_on_device(&self) -> bool {
        self.memory == Memory::Device
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's only owner.
        unsafe { release(&*self.context, Object::Allocation(self.memory, self.address)) };
    }
}

/// Page-locked host memory, which starts as zeros. Kernels reach it at the same address.
pub struct Pinned(Buffer);

impl Pinned {
    pub fn new(context: &Arc<Context>, purpose: &str, bytes: usize) -> Result<Self> {
        let buffer = Buffer::allocate(context, Memory::Pinned, purpose, bytes)?;
        // SAFETY: that many bytes were just allocated.
        unsafe { (buffer.address as *mut u8).write_bytes(0, bytes) };
        Ok(Self(buffer))
    }

    pub fn address(&self) -> Address {
        self.0.address
    }

    /// The bytes. Whoever gave their address to the device has waited for it, as [`super::Stream`] demands.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: they are allocated, initialised and borrowed with `self`.
        unsafe { std::slice::from_raw_parts_mut(self.0.address as *mut u8, self.0.bytes) }
    }
}
