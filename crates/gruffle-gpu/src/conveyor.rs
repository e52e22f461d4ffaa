//! Streams matrices from host memory through the device, for long steps.
//!
//! The matrices lie repacked in pinned memory, and take turns in two places on the device. While a stage reads
//! one, the next matrix is on its way into the other, so the bus never rests. The host does the waiting, since it
//! has nothing else to do.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use gruffle_core::Result;

use crate::driver::{Address, Context, Event, Stream};
use crate::kernel::{Launch, Library};
use crate::resources::{Allocate, Fill};
use crate::weights::Matrix;

const PLACES: usize = 2;

/// A matrix's way onto the device.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    from: Address,
    to: Address,
    bytes: usize,
}

/// Makes room on the device for matrices in pinned memory, which come in the order of their use.
pub fn make_room(mut matrices: Vec<&mut Matrix>, allocate: &mut Allocate) -> Result<Vec<Load>> {
    for place in 0..PLACES.min(matrices.len()) {
        let largest = matrices.iter().skip(place).step_by(PLACES).map(|matrix| matrix.bytes).max();
        let slabs = allocate("streamed weights", largest.unwrap_or(0), Fill::Scratch)?;
        matrices.iter_mut().skip(place).step_by(PLACES).for_each(|matrix| matrix.args.slabs = slabs);
    }
    let load = |matrix: &&mut Matrix| Load { from: matrix.home, to: matrix.args.slabs, bytes: matrix.bytes };
    Ok(matrices.iter().map(load).collect())
}

pub struct Conveyor {
    stream: Stream,
    arrived: [Event; PLACES],
    loads: Vec<Load>,
    /// The load that the step needs next.
    next: usize,
}

impl Conveyor {
    /// The loads' memory must outlive it.
    pub fn new(context: &Arc<Context>, loads: Vec<Load>) -> Result<Self> {
        let arrived = [Event::new(context)?, Event::new(context)?];
        Ok(Self { stream: Stream::new(context)?, arrived, loads, next: 0 })
    }

    /// Sends a step's first matrices on their way. No stage of an earlier step may still be running.
    pub fn start(&mut self) -> Result<()> {
        self.next = 0;
        (0..PLACES).try_for_each(|index| self.queue(index))
    }

    /// Runs launches, among which each range of `readers` needs the next matrix.
    ///
    /// # Safety
    /// As for [`Library::run`].
    pub unsafe fn run(
        &mut self,
        library: &Library,
        stream: &Stream,
        launches: &[Launch],
        readers: &[Range<usize>],
    ) -> Result<()> {
        let mut done = 0;
        for reader in readers {
            // SAFETY: the caller's promise, and the matrix is in its place from the first wait to the second.
            unsafe {
                library.run(stream, &launches[done..reader.start])?;
                self.arrived[self.next % PLACES].wait()?;
                library.run(stream, &launches[reader.clone()])?;
            }
            stream.wait()?;
            self.queue(self.next + PLACES)?;
            (self.next, done) = (self.next + 1, reader.end);
        }
        // SAFETY: the caller's promise.
        unsafe { library.run(stream, &launches[done..]) }
    }

    fn queue(&self, index: usize) -> Result<()> {
        let Some(&Load { from, to, bytes }) = self.loads.get(index) else { return Ok(()) };
        // SAFETY: both ends are allocations of at least that size, and the pinned one was written at load alone.
        unsafe { self.stream.upload(to, slice::from_raw_parts(from as *const u8, bytes))? };
        self.stream.record(&self.arrived[index % PLACES])
    }
}
