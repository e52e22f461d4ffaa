//! The raw calls of one open device, which CUDA, HIP and the emulator each implement.

use std::ffi::{CStr, c_void};

use gruffle_core::Result;

/// A pointer, as kernels see it. Zero is null.
pub type Address = u64;

/// An open device. Every owned handle keeps its device alive.
pub type Context = dyn Driver;

/// A driver's name for something that it made. Only that driver knows what it means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub *mut c_void);

// SAFETY: a driver's handles may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: a driver's handles may be used from several threads at once.
unsafe impl Sync for Handle {}

/// Where an allocation lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// On the device.
    Device,
    /// On the host, page-locked. Kernels reach it at the same address.
    Pinned,
}

/// What a driver has made, and must destroy.
#[derive(Clone, Copy, Debug)]
pub enum Object {
    /// Memory from [`Driver::allocate`].
    Allocation(Memory, Address),
    /// A module from [`Driver::load_module`].
    Module(Handle),
    /// A stream from [`Driver::create_stream`].
    Stream(Handle),
    /// An event from [`Driver::create_event`].
    Event(Handle),
    /// A graph from [`Driver::end_capture`].
    Graph(Handle),
}

/// The configuration of a launch, which is one-dimensional.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// The blocks in the grid.
    pub blocks: u32,
    /// The threads in a block.
    pub threads: u32,
    /// A block's dynamic shared memory.
    pub shared_bytes: u32,
    /// Whether to launch with PDL: the kernel may start while the one before it runs, and calls `pdl_wait`.
    pub pdl: bool,
}

/// The calls of one open device. Any thread may make them, and they leave its current device as it was.
///
/// # Safety
/// The unsafe methods share one demand: each handle is of the right kind, from this driver and not yet destroyed,
/// and each range of memory stays allocated until the work on it is done.
#[allow(clippy::missing_safety_doc, reason = "the trait's own section covers every method")]
pub trait Driver: Send + Sync {
    /// What messages call the device.
    fn name(&self) -> &str;

    /// Bytes of device memory that no process has taken.
    fn free_memory(&self) -> Result<usize>;
    /// Allocates at least one byte, or gives `None` if there is no room.
    fn allocate(&self, memory: Memory, bytes: usize) -> Result<Option<Address>>;
    /// Loads an image, which is whole and from the device's compiler.
    unsafe fn load_module(&self, image: &[u8]) -> Result<Handle>;
    /// Looks up a kernel, and allows it so much dynamic shared memory. It lives as long as its module.
    unsafe fn function(&self, module: Handle, name: &CStr, shared_bytes: u32) -> Result<Handle>;
    /// Makes a non-blocking stream.
    fn create_stream(&self) -> Result<Handle>;
    /// Makes an event without timing. With `sleeps`, a thread that waits for it leaves its core, and wakes later.
    fn create_event(&self, sleeps: bool) -> Result<Handle>;
    /// Destroys an object. Memory is freed only after the work that uses it.
    unsafe fn destroy(&self, object: Object) -> Result<()>;

    /// Queues a memset.
    unsafe fn fill(&self, stream: Handle, to: Address, byte: u8, bytes: usize) -> Result<()>;
    /// Queues a copy. Memory that is not pinned is taken in before this returns.
    unsafe fn upload(&self, stream: Handle, to: Address, bytes: &[u8]) -> Result<()>;
    /// Copies after all earlier work, and waits. A range that is not allocated is an error.
    unsafe fn download(&self, stream: Handle, from: Address, bytes: &mut [u8]) -> Result<()>;
    /// Queues a kernel. `arguments` are its one parameter, and are taken in before this returns.
    unsafe fn launch(&self, stream: Handle, function: Handle, grid: Grid, arguments: &[u8]) -> Result<()>;

    /// From now on the stream records launches, and does not run them. Other threads go on as before.
    unsafe fn begin_capture(&self, stream: Handle) -> Result<()>;
    /// Instantiates the graph of what was recorded. The capture ends even if this fails.
    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle>;
    /// Queues a graph's launches.
    unsafe fn replay(&self, stream: Handle, graph: Handle) -> Result<()>;

    /// Puts the event after all work so far.
    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()>;
    /// Waits for the work before the event.
    unsafe fn wait_for_event(&self, event: Handle) -> Result<()>;
    /// Waits for all of the stream's work.
    unsafe fn wait_for_stream(&self, stream: Handle) -> Result<()>;
}

/// Destroys something. After a fault the driver refuses, and the process has nothing better to do than go on.
///
/// # Safety
/// The caller is the object's only owner.
pub unsafe fn release(context: &Context, object: Object) {
    // SAFETY: the caller's promise.
    if let Err(error) = unsafe { context.destroy(object) } {
        tracing::debug!("{error}");
    }
}
