//! Owning device memory. What lays memory out takes an [`Allocate`], so that it runs without a device too.

use std::sync::Arc;

use gruffle_core::Result;

use crate::driver::{Address, Buffer, Context, Memory, Stream};

/// What new memory starts as.
#[derive(Clone, Copy, Debug)]
pub enum Fill<'a> {
    /// Anything: an upload writes all of it.
    Later,
    /// The same, but in pinned host memory.
    Pinned,
    /// NaN, so that a kernel that reads before writing fails every time, and not by chance.
    Scratch,
    Zeros,
    Bytes(&'a [u8]),
}

/// Takes a purpose, a size and contents.
pub type Allocate<'a> = dyn FnMut(&str, usize, Fill) -> Result<Address> + 'a;

/// Allocations, each of its exact size, so that a memory checker sees any access beyond one.
pub struct Allocations(Vec<Buffer>);

impl Allocations {
    /// Makes all that `lay_out` asks for, and waits until it is filled.
    pub fn make<T>(
        context: &Arc<Context>,
        lay_out: impl FnOnce(&mut Allocate) -> Result<T>,
    ) -> Result<(Self, T)> {
        let mut buffers = Vec::new();
        let stream = Stream::new(context)?;
        let layout = lay_out(&mut |purpose, bytes, fill| {
            let memory = if matches!(fill, Fill::Pinned) { Memory::Pinned } else { Memory::Device };
            let buffer = Buffer::allocate(context, memory, purpose, bytes)?;
            match fill {
                Fill::Later | Fill::Pinned => {}
                Fill::Scratch => stream.fill(&buffer, 0xff)?,
                Fill::Zeros => stream.fill(&buffer, 0)?,
                // SAFETY: no more than the buffer's size is copied, from memory that is not pinned.
                Fill::Bytes(contents) => unsafe { stream.upload(buffer.address(), &contents[..bytes])? },
            }
            let address = buffer.address();
            buffers.push(buffer);
            Ok(address)
        })?;
        stream.wait()?;
        Ok((Self(buffers), layout))
    }

    /// Of those on the device.
    pub fn bytes(&self) -> usize {
        self.0.iter().filter(|buffer| buffer.is_on_device()).map(Buffer::bytes).sum()
    }
}

/// Allocates a copy of some numbers.
pub fn constant<T: bytemuck::Pod>(allocate: &mut Allocate, purpose: &str, numbers: &[T]) -> Result<Address> {
    allocate(purpose, size_of_val(numbers), Fill::Bytes(bytemuck::cast_slice(numbers)))
}
