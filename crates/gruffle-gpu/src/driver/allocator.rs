//! Allocating all that a model needs. Code that lays memory out takes an [`Allocator`], so that it can also be
//! run without a device, to predict what loading will take.

use std::fmt;
use std::sync::Arc;

use gruffle_core::Result;

use super::api::{Address, Context, Memory};
use super::buffer::Buffer;
use super::stream::Stream;

/// What an allocation is for. This decides where it lies, how the memory plan counts it, and what errors call it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose<'a> {
    /// The tensor of this name, on the device.
    Weights(&'a str),
    /// The tensor of this name, in pinned host memory.
    PinnedWeights(&'a str),
    CachedExperts,
    KvCache,
    RecurrentState,
    /// Activations or scratch memory on the device, with a description for errors.
    Workspace(&'static str),
    /// Pinned host memory that transfers pass through, with a description for errors.
    Staging(&'static str),
}

impl<'a> Purpose<'a> {
    pub const ACTIVATIONS: Self = Self::Workspace("activations");

    pub fn weights_in(memory: Memory, name: &'a str) -> Self {
        if memory == Memory::Device { Self::Weights(name) } else { Self::PinnedWeights(name) }
    }

    pub fn memory(self) -> Memory {
        match self {
            Self::PinnedWeights(_) | Self::Staging(_) => Memory::Pinned,
            Self::Weights(_)
            | Self::CachedExperts
            | Self::KvCache
            | Self::RecurrentState
            | Self::Workspace(_) => Memory::Device,
        }
    }
}

impl fmt::Display for Purpose<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Weights(name) | Self::PinnedWeights(name) => write!(f, "tensor {name}"),
            Self::CachedExperts => f.write_str("the cache of experts"),
            Self::KvCache => f.write_str("the KV cache"),
            Self::RecurrentState => f.write_str("recurrent state"),
            Self::Workspace(what) | Self::Staging(what) => f.write_str(what),
        }
    }
}

/// What new memory starts as. Pinned memory is either uninitialised or zeros.
#[derive(Clone, Copy, Debug)]
pub enum Fill<'a> {
    /// Anything, since a copy will write all that is read.
    Uninitialised,
    /// NaN, so that a kernel that reads before writing fails every time, and not by chance.
    Nan,
    Zeros,
    Bytes(&'a [u8]),
}

/// Makes allocations, or in a dry run only counts them.
pub trait Allocator {
    fn allocate(&mut self, purpose: Purpose, bytes: usize, fill: Fill) -> Result<Address>;
}

impl dyn Allocator + '_ {
    /// Allocates room for `count` numbers that kernels write before they read them.
    pub fn scratch<T>(&mut self, purpose: Purpose, count: usize) -> Result<Address> {
        self.allocate(purpose, count * size_of::<T>(), Fill::Nan)
    }

    /// Allocates a copy of some numbers.
    pub fn copy_of<T: bytemuck::Pod>(&mut self, purpose: Purpose, numbers: &[T]) -> Result<Address> {
        self.allocate(purpose, size_of_val(numbers), Fill::Bytes(bytemuck::cast_slice(numbers)))
    }
}

/// Owns allocations. Each has its exact size, so that a memory checker sees any access beyond one.
pub struct Allocations(Vec<Buffer>);

impl Allocations {
    /// Makes all that `lay_out` asks for, and waits until it is filled.
    pub fn make<T>(
        context: &Arc<Context>,
        lay_out: impl FnOnce(&mut dyn Allocator) -> Result<T>,
    ) -> Result<(Self, T)> {
        let mut allocator = OnDevice { stream: Stream::new(context)?, context, buffers: Vec::new() };
        let layout = lay_out(&mut allocator)?;
        allocator.stream.wait()?;
        Ok((Self(allocator.buffers), layout))
    }

    /// The bytes on the device, without those that are pinned on the host.
    pub fn device_bytes(&self) -> usize {
        self.0.iter().filter(|buffer| buffer.is_on_device()).map(Buffer::bytes).sum()
    }
}

struct OnDevice<'a> {
    /// The stream is dropped first, which waits for the fills of the buffers.
    stream: Stream,
    context: &'a Arc<Context>,
    buffers: Vec<Buffer>,
}

impl Allocator for OnDevice<'_> {
    fn allocate(&mut self, purpose: Purpose, bytes: usize, fill: Fill) -> Result<Address> {
        let buffer = Buffer::new(self.context, purpose.memory(), &purpose, bytes)?;
        let address = buffer.address();
        match fill {
            // SAFETY: that many bytes were just allocated, and nothing else has their address.
            Fill::Zeros if !buffer.is_on_device() => unsafe { (address as *mut u8).write_bytes(0, bytes) },
            Fill::Uninitialised => {}
            Fill::Nan => self.stream.fill(&buffer, 0xff)?,
            Fill::Zeros => self.stream.fill(&buffer, 0)?,
            // SAFETY: no more than the buffer's size is copied, from memory that is not pinned.
            Fill::Bytes(contents) => unsafe { self.stream.upload(address, &contents[..bytes])? },
        }
        self.buffers.push(buffer);
        Ok(address)
    }
}

/// Pinned host memory that some [`Allocations`] own. Kernels reach it at the same address as the host.
#[derive(Clone, Copy, Debug)]
pub struct Pinned {
    pub address: Address,
    pub bytes: usize,
}

impl Pinned {
    pub fn allocate(allocator: &mut dyn Allocator, what: &'static str, bytes: usize) -> Result<Self> {
        Ok(Self { address: allocator.allocate(Purpose::Staging(what), bytes, Fill::Zeros)?, bytes })
    }

    /// # Safety
    /// The allocations are real and outlive the slice, and nothing else touches the memory while the slice lives.
    pub unsafe fn as_slice<'a, T: bytemuck::Pod>(self) -> &'a mut [T] {
        // SAFETY: the caller's promises. A driver aligns allocations for any number.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut T, self.bytes / size_of::<T>()) }
    }
}
