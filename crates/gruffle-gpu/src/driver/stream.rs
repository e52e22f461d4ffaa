//! Streams, and what is queued on them: kernels, copies, events and graphs.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use gruffle_core::Result;

use super::api::{Address, Context, Grid, Handle, Object, release};
use super::buffer::Buffer;

/// A handle that is destroyed when dropped.
struct Owned {
    context: Arc<Context>,
    raw: Handle,
    kind: fn(Handle) -> Object,
}

impl Owned {
    fn new(context: &Arc<Context>, kind: fn(Handle) -> Object, raw: Handle) -> Self {
        Self { context: context.clone(), raw, kind }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        unsafe { release(&*self.context, (self.kind)(self.raw)) };
    }
}

/// A loaded kernel, with the size of its blocks.
pub struct Function {
    _module: Owned,
    raw: Handle,
    threads: u32,
    shared_bytes: u32,
}

impl Function {
    /// Loads the kernel `name` from an image that the compiler made. A launch may add `spare_bytes` of shared memory.
    pub fn load(
        context: &Arc<Context>,
        image: &[u8],
        name: &str,
        threads: usize,
        shared_bytes: usize,
        spare_bytes: usize,
    ) -> Result<Self> {
        let name = CString::new(name).expect("a kernel's name is an identifier");
        let threads = threads as u32;
        let shared_bytes = shared_bytes as u32;
        // SAFETY: the image is whole.
        let module = Owned::new(context, Object::Module, unsafe { context.load_module(image)? });
        // SAFETY: the module is alive.
        let raw = unsafe { context.function(module.raw, &name, shared_bytes + spare_bytes as u32)? };
        Ok(Self { _module: module, raw, threads, shared_bytes })
    }
}

/// A queue of work. Dropping one of our own waits for it, so it must be dropped before what its work uses.
pub struct Stream {
    context: Arc<Context>,
    raw: Handle,
    owned: bool,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { context: context.clone(), raw: context.create_stream()?, owned: true })
    }

    /// # Safety
    /// `raw` is null or a stream of the context, and outlives the result.
    pub unsafe fn borrowed(context: &Arc<Context>, raw: *mut c_void) -> Self {
        Self { context: context.clone(), raw: Handle(raw), owned: false }
    }

    pub fn fill(&self, buffer: &Buffer, byte: u8) -> Result<()> {
        // SAFETY: the range is the buffer's own.
        unsafe { self.context.fill(self.raw, buffer.address(), byte, buffer.bytes()) }
    }

    /// # Safety
    /// The device has room at `to`. If `bytes` are pinned, they stay as they are until the copy is done.
    pub unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context.upload(self.raw, to, bytes) }
    }

    /// Copies after all earlier work, and waits. The driver refuses a range that is not allocated.
    pub fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the handle is alive.
        unsafe { self.context.download(self.raw, from, bytes) }
    }

    /// Queues a kernel. With `pdl` it may start while the one before it runs. It takes `spare_bytes` more shared
    /// memory than it uses.
    ///
    /// # Safety
    /// `arguments` are the kernel's one parameter, and what they point to is valid until it has run.
    pub unsafe fn launch(
        &self,
        function: &Function,
        blocks: u32,
        spare_bytes: usize,
        arguments: &[u8],
        pdl: bool,
    ) -> Result<()> {
        let shared_bytes = function.shared_bytes + spare_bytes as u32;
        let grid = Grid { blocks, threads: function.threads, shared_bytes, pdl };
        // SAFETY: the caller's promise.
        unsafe { self.context.launch(self.raw, function.raw, grid, arguments) }
    }

    /// Records what `work` queues, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // SAFETY: the handle is alive.
        unsafe { self.context.begin_capture(self.raw)? };
        let queued = work();
        // SAFETY: the handle is alive. The capture must end even if the work failed.
        let ended = unsafe { self.context.end_capture(self.raw) };
        queued.and(ended.map(|raw| Graph(Owned::new(&self.context, Object::Graph, raw))))
    }

    /// # Safety
    /// As for each launch that the graph captured.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context.replay(self.raw, graph.0.raw) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { self.context.record(self.raw, event.0.raw) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        unsafe { self.context.wait_for_stream(self.raw) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            if let Err(error) = self.wait() {
                tracing::debug!("{error}");
            }
            // SAFETY: this is the stream's only owner.
            unsafe { release(&*self.context, Object::Stream(self.raw)) };
        }
    }
}

/// A point in a stream.
pub struct Event(Owned);

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self(Owned::new(context, Object::Event, context.create_event(false)?)))
    }

    /// An event whose waiter sleeps, and so leaves its core to the CPU's experts.
    pub fn sleeping(context: &Arc<Context>) -> Result<Self> {
        Ok(Self(Owned::new(context, Object::Event, context.create_event(true)?)))
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        unsafe { self.0.context.wait_for_event(self.0.raw) }
    }
}

/// Captured work, ready to run again and again.
pub struct Graph(Owned);
