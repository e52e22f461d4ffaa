//! Double-buffered weight streaming, which takes matrices from host memory through the device in long steps.
//!
//! The matrices lie repacked in pinned memory. While a node reads one, the next is on its way into the other buffer,
//! so the bus never rests. The host does the waiting, since it has nothing else to do.

use std::slice;
use std::sync::Arc;

use gruffle_core::Result;

use crate::driver::{Context, Event, Stream};
use crate::kernel::Library;
use crate::lower::LoweredSegment;
use crate::memory::{STREAMING_BUFFERS, StreamedMatrix};

pub struct WeightStreamer {
    copies: Stream,
    /// For each buffer, the end of the last copy into it.
    arrived: [Event; STREAMING_BUFFERS],
    matrices: Vec<StreamedMatrix>,
    /// The matrix that the step needs next.
    next: usize,
}

impl WeightStreamer {
    /// The matrices' memory must outlive the streamer.
    pub fn new(context: &Arc<Context>, matrices: Vec<StreamedMatrix>) -> Result<Self> {
        let arrived = [Event::new(context)?, Event::new(context)?];
        Ok(Self { copies: Stream::new(context)?, arrived, matrices, next: 0 })
    }

    /// Sends a step's first matrices on their way. No kernel of an earlier step may still be running.
    pub fn start(&mut self) -> Result<()> {
        self.next = 0;
        (0..STREAMING_BUFFERS).try_for_each(|index| self.send(index))
    }

    /// Runs a segment, and has each streamed matrix on the device while its readers run.
    ///
    /// # Safety
    /// The launches meet the demands of [`Library::run`].
    pub unsafe fn run(&mut self, library: &Library, stream: &Stream, segment: &LoweredSegment) -> Result<()> {
        let mut done = 0;
        for readers in &segment.streamed_readers {
            // SAFETY: the caller's promise, and the matrix stays in its buffer from the first wait to the second.
            unsafe {
                library.run(stream, &segment.launches[done..readers.start])?;
                self.arrived[self.next % STREAMING_BUFFERS].wait()?;
                library.run(stream, &segment.launches[readers.clone()])?;
            }
            stream.wait()?;
            self.send(self.next + STREAMING_BUFFERS)?;
            self.next += 1;
            done = readers.end;
        }
        // SAFETY: the caller's promise.
        unsafe { library.run(stream, &segment.launches[done..]) }
    }

    fn send(&self, index: usize) -> Result<()> {
        let Some(&StreamedMatrix { from, to, bytes }) = self.matrices.get(index) else { return Ok(()) };
        // SAFETY: both ends are allocations of at least that size, and the pinned one was written at load alone.
        unsafe { self.copies.upload(to, slice::from_raw_parts(from as *const u8, bytes))? };
        self.copies.record(&self.arrived[index % STREAMING_BUFFERS])
    }
}
