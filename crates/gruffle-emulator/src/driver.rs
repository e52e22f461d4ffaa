//! A driver over host memory. Work is done as it is queued, so there is never any to wait for.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use gruffle_core::{Error, Result};
use gruffle_gpu::Target;
use gruffle_gpu::driver::{Address, Driver, Grid, Handle, Memory, Object};

use crate::launch::{Launch, Workspace};
use crate::ledger::Ledger;
use crate::lock::lock;
use crate::memory::{Heap, Region};
use crate::module::Module;
use crate::signals;

const MAX_THREADS: u32 = 1024;
/// The free memory that the emulator claims to have. Its memory is really the host's.
const FREE_BYTES: usize = 8 << 30;

/// An emulated device.
pub struct Emulator {
    target: Target,
    heap: Mutex<Heap>,
    ledger: Arc<Ledger>,
    handles: AtomicUsize,
    /// How many more allocations succeed.
    allowance: AtomicUsize,
    modules: Mutex<HashMap<usize, Arc<Module>>>,
    streams: Mutex<HashMap<usize, Stream>>,
    graphs: Mutex<HashMap<usize, Vec<Launch>>>,
    idle: Mutex<Vec<Workspace>>,
}

#[derive(Default)]
struct Stream {
    /// How many kernels the stream has run. This seeds the next one's order, so a failure comes back on every run.
    launches: u64,
    captured: Option<Vec<Launch>>,
}

impl Emulator {
    /// A device with the target's lanes and shared memory.
    pub fn new(target: Target) -> Self {
        signals::catch();
        let (heap, modules, streams, graphs, idle) = Default::default();
        Self {
            target,
            heap,
            ledger: Arc::default(),
            handles: AtomicUsize::new(1),
            allowance: AtomicUsize::new(usize::MAX),
            modules,
            streams,
            graphs,
            idle,
        }
    }

    /// Runs out of memory after so many allocations.
    pub fn allowing(self, allocations: usize) -> Self {
        Self { allowance: allocations.into(), ..self }
    }

    /// What has been allocated. It can still be read once the device has gone into a back end.
    pub fn ledger(&self) -> Arc<Ledger> {
        self.ledger.clone()
    }

    fn new_handle(&self) -> Handle {
        Handle(ptr::without_provenance_mut(self.handles.fetch_add(1, Ordering::Relaxed)))
    }

    fn register<T>(&self, table: &Mutex<HashMap<usize, T>>, value: T) -> Handle {
        let handle = self.new_handle();
        lock(table).insert(handle.0.addr(), value);
        handle
    }

    fn with_stream<T>(&self, stream: Handle, work: impl FnOnce(&mut Stream) -> T) -> T {
        work(lock(&self.streams).entry(stream.0.addr()).or_default())
    }

    /// The pointer for a copy or a fill, if one allocation holds the whole range.
    fn checked(&self, address: Address, bytes: usize) -> Result<*mut u8> {
        match lock(&self.heap).holds(address as usize, bytes) {
            true => Ok(address as *mut u8),
            false => Err(Error::Device(format!("no allocation holds {bytes} bytes at {address:#x}"))),
        }
    }

    /// # Safety
    /// The arguments suit the kernel.
    unsafe fn run(&self, stream: Handle, launch: &Launch) -> Result<()> {
        let seed = self.with_stream(stream, |stream| {
            stream.launches += 1;
            stream.launches
        });
        let mut workspace = lock(&self.idle).pop().unwrap_or_default();
        // SAFETY: the caller's promise.
        let outcome =
            unsafe { launch.run(self.target.lanes, &self.heap, &mut workspace, &mut Rng::with_seed(seed)) };
        lock(&self.idle).push(workspace);
        outcome.map_err(|why| failed(&launch.module, &why))
    }

    /// Why a real device would refuse the launch.
    fn objection(&self, Launch { module, grid, arguments }: &Launch) -> Option<String> {
        let Grid { blocks, threads, shared_bytes, pdl } = *grid;
        let (shared, max_shared) = (module.static_bytes + shared_bytes as usize, self.target.shared_bytes);
        if blocks == 0
            || !(1..=MAX_THREADS).contains(&threads)
            || !(threads as usize).is_multiple_of(self.target.lanes)
        {
            Some(format!("it cannot run as {blocks} blocks of {threads} threads"))
        } else if shared > max_shared {
            Some(format!("it needs {shared} bytes of shared memory, and a block may have {max_shared}"))
        } else if arguments.len() != module.parameter_bytes {
            Some(format!("it takes {} bytes of arguments, not {}", module.parameter_bytes, arguments.len()))
        } else {
            pdl.then(|| "the emulator has no PDL".into())
        }
    }
}

fn failed(module: &Module, why: &str) -> Error {
    Error::Device(format!("{} failed in the emulator: {why}", module.name))
}

fn unknown(what: &str) -> Error {
    Error::Device(format!("the emulator has no such {what}"))
}

impl Driver for Emulator {
    fn name(&self) -> &str {
        "the emulator"
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(FREE_BYTES)
    }

    fn allocate(&self, memory: Memory, bytes: usize) -> Result<Option<Address>> {
        if self
            .allowance
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
            .is_err()
        {
            return Ok(None);
        }
        Ok(Region::new(bytes).map(|region| {
            let address = region.range().start as Address;
            lock(&self.heap).insert(region);
            self.ledger.allocate(memory, bytes);
            address
        }))
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<Handle> {
        // SAFETY: the image is from the emulator's compiler.
        let module = unsafe { Module::load(image) }
            .map_err(|error| Error::Device(format!("the emulator cannot load a kernel: {error:?}")))?;
        Ok(self.register(&self.modules, Arc::new(module)))
    }

    unsafe fn function(&self, module: Handle, name: &CStr, _: u32) -> Result<Handle> {
        let is_named = |module: &Arc<Module>| module.name.as_bytes() == name.to_bytes();
        lock(&self.modules)
            .get(&module.0.addr())
            .is_some_and(is_named)
            .then_some(module)
            .ok_or_else(|| unknown("kernel"))
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(self.new_handle())
    }

    fn create_event(&self, _: bool) -> Result<Handle> {
        Ok(self.new_handle())
    }

    unsafe fn destroy(&self, object: Object) -> Result<()> {
        match object {
            Object::Allocation(memory, address) => {
                if let Some(region) = lock(&self.heap).remove(address as usize) {
                    self.ledger.free(memory, region.range().len());
                }
            }
            Object::Module(module) => _ = lock(&self.modules).remove(&module.0.addr()),
            Object::Stream(stream) => _ = lock(&self.streams).remove(&stream.0.addr()),
            Object::Graph(graph) => _ = lock(&self.graphs).remove(&graph.0.addr()),
            Object::Event(_) => {}
        }
        Ok(())
    }

    unsafe fn fill(&self, _: Handle, to: Address, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the range is checked.
        unsafe { self.checked(to, bytes)?.write_bytes(byte, bytes) };
        Ok(())
    }

    unsafe fn upload(&self, _: Handle, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range is checked.
        unsafe { self.checked(to, bytes.len())?.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn download(&self, _: Handle, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the range is checked.
        unsafe { self.checked(from, bytes.len())?.copy_to(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn launch(&self, stream: Handle, function: Handle, grid: Grid, arguments: &[u8]) -> Result<()> {
        let module = lock(&self.modules).get(&function.0.addr()).cloned().ok_or_else(|| unknown("kernel"))?;
        let launch = Launch { module, grid, arguments: arguments.to_vec() };
        if let Some(why) = self.objection(&launch) {
            return Err(failed(&launch.module, &why));
        }
        match self
            .with_stream(stream, |stream| stream.captured.as_mut().map(|graph| graph.push(launch.clone())))
        {
            Some(()) => Ok(()),
            // SAFETY: the caller's promise.
            None => unsafe { self.run(stream, &launch) },
        }
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        self.with_stream(stream, |stream| stream.captured = Some(Vec::new()));
        Ok(())
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let launches =
            self.with_stream(stream, |stream| stream.captured.take()).ok_or_else(|| unknown("capture"))?;
        Ok(self.register(&self.graphs, launches))
    }

    unsafe fn replay(&self, stream: Handle, graph: Handle) -> Result<()> {
        let launches = lock(&self.graphs).get(&graph.0.addr()).cloned().ok_or_else(|| unknown("graph"))?;
        // SAFETY: the promise made for each launch.
        launches.iter().try_for_each(|launch| unsafe { self.run(stream, launch) })
    }

    unsafe fn record(&self, _: Handle, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn wait_for_event(&self, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn wait_for_stream(&self, _: Handle) -> Result<()> {
        Ok(())
    }
}
