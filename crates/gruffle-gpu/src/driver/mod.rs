//! Safe handles over a [`Driver`], which is the raw calls of one open device.

pub(crate) mod cuda;
pub mod hip;
mod memory;
mod stream;

use std::ffi::{CStr, c_void};

use gruffle_core::Result;

pub use memory::{Address, HOST};
pub(crate) use memory::{Buffer, Pinned};
pub(crate) use stream::{Event, Function, Graph, Stream};

/// An open device. Every handle keeps its own alive.
pub(crate) type Context = dyn Driver;

/// A driver's name for something that it made. Only that driver knows what it means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub *mut c_void);

// SAFETY: a driver's handles may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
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
    /// From [`Driver::allocate`].
    Allocation(Memory, Address),
    /// From [`Driver::load_module`].
    Module(Handle),
    /// From [`Driver::create_stream`].
    Stream(Handle),
    /// From [`Driver::create_event`].
    Event(Handle),
    /// From [`Driver::end_capture`].
    Graph(Handle),
}

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// All in one dimension.
    pub blocks: u32,
    /// Of a block, all in one dimension.
    pub threads: u32,
    /// A block's dynamic shared memory.
    pub shared_bytes: u32,
    /// The kernel may start once the one before has allowed it, and waits for that one itself.
    pub early: bool,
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
    /// `None` if there is no room. `bytes` is not zero.
    fn allocate(&self, memory: Memory, bytes: usize) -> Result<Option<Address>>;
    /// Loads an image, which is whole and from the device's compiler.
    unsafe fn load_module(&self, image: &[u8]) -> Result<Handle>;
    /// A module's kernel, allowed so much dynamic shared memory. It lives as long as the module.
    unsafe fn function(&self, module: Handle, name: &CStr, shared_bytes: u32) -> Result<Handle>;
    /// A stream that waits for no other.
    fn create_stream(&self) -> Result<Handle>;
    /// An event that keeps no time.
    fn create_event(&self) -> Result<Handle>;
    /// Memory is freed only after the work that uses it.
    unsafe fn destroy(&self, object: Object) -> Result<()>;

    /// Queues setting each of so many bytes.
    unsafe fn fill(&self, stream: Handle, to: Address, byte: u8, bytes: usize) -> Result<()>;
    /// Queues a copy. Memory that is not pinned is taken in before this returns.
    unsafe fn upload(&self, stream: Handle, to: Address, bytes: &[u8]) -> Result<()>;
    /// Copies after all earlier work, and waits. A range that is not allocated is an error.
    unsafe fn download(&self, stream: Handle, from: Address, bytes: &mut [u8]) -> Result<()>;
    /// Queues a kernel. `arguments` are its one parameter, and are taken in before this returns.
    unsafe fn launch(&self, stream: Handle, function: Handle, grid: Grid, arguments: &[u8]) -> Result<()>;

    /// From now on the stream records launches, and does not run them. Other threads go on as before.
    unsafe fn begin_capture(&self, stream: Handle) -> Result<()>;
    /// The graph of what was recorded. The capture ends even if this fails.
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
unsafe fn release(context: &Context, object: Object) {
    // SAFETY: the caller's promise.
    if let Err(error) = unsafe { context.destroy(object) } {
        tracing::debug!("{error}");
    }
}
