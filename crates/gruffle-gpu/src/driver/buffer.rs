//! One allocation, on the device or in pinned host memory.

use std::fmt::Display;
use std::sync::Arc;

use gruffle_core::{Error, Result};

use super::api::{Address, Context, Memory, Object, release};

/// What an error calls the place that has run out of pinned memory.
pub const HOST: &str = "the host";

/// An allocation that is freed when dropped.
pub struct Buffer {
    context: Arc<Context>,
    memory: Memory,
    address: Address,
    bytes: usize,
}

impl Buffer {
    /// If there is no room, the error names the `purpose`.
    pub fn new(context: &Arc<Context>, memory: Memory, purpose: &dyn Display, bytes: usize) -> Result<Self> {
        let address = context.allocate(memory, bytes.max(1))?.ok_or_else(|| {
            let device = if memory == Memory::Device { context.name() } else { HOST };
            Error::OutOfMemory { device: device.into(), purpose: purpose.to_string(), bytes }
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
