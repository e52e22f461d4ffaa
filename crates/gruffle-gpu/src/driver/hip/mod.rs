//! AMD's HIP runtime, which is loaded at run time. This has not run on hardware.

pub mod ffi;

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::LazyLock;

use gruffle_core::{Error, Result};
use libloading::Library;

use super::api::{Address, Driver, Grid, Handle, Memory, Object};
use crate::loader::rocm;
use crate::target::{Chip, MemoryKind, Properties};

use ffi::*;

pub const NOT_INSTALLED: &str = "ROCm's libamdhip64 is not installed";

/// Calls the runtime. A failure becomes an error that names the call.
macro_rules! call {
    ($api:ident.$name:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($name), ($api.$name)($($argument),*))
    };
}

/// Calls a function of the runtime that writes its result through its first argument, and gives that result.
macro_rules! get {
    ($api:ident.$name:ident($($argument:expr),* $(,)?)) => {{
        let mut result = MaybeUninit::zeroed();
        call!($api.$name(result.as_mut_ptr(), $($argument),*)).map(|()| result.assume_init())
    }};
}

impl Api {
    /// Finds and loads the runtime, once, if it is installed.
    fn get() -> Result<Option<&'static Self>> {
        static FOUND: LazyLock<Result<Option<Api>, String>> =
            LazyLock::new(|| rocm::find("amdhip64", Api::open));
        FOUND.as_ref().map(Option::as_ref).map_err(|why| Error::Device(why.clone()))
    }

    fn open(path: &Path, library: &'static Library) -> std::result::Result<Self, String> {
        let other = |why| format!("{} is not HIP's runtime: {why}", path.display());
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        let status =
            unsafe { (Greeting::load(library, "hip").map_err(other)?.RuntimeGetVersion)(&mut version) };
        // Without a GPU, it may not even tell its version.
        if status == hipSuccess {
            let version = version.cast_unsigned();
            rocm::check_release(path, (version / 10_000_000, version / 100_000 % 100))?;
        }
        Self::load(library, "hip").map_err(other)
    }

    fn check(&self, call: &str, status: hipError_t) -> Result<()> {
        if status == hipSuccess {
            return Ok(());
        }
        // SAFETY: for any status, known or not, this returns a static C string.
        let meaning = unsafe { CStr::from_ptr((self.GetErrorString)(status)) }.to_string_lossy();
        Err(Error::Device(format!("AMD's driver reports: {meaning} (in hip{call})")))
    }
}

/// The properties of each of AMD's devices, by ordinal, or `None` if no runtime is installed.
pub fn properties() -> Result<Option<Vec<Properties>>> {
    let Some(api) = Api::get()? else { return Ok(None) };
    let counts_pairs = std::env::var_os("GPU_ENABLE_WGP_MODE").is_none_or(|mode| mode != "0");
    let text =
        |bytes: &[u8]| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
    let describe = |ordinal| {
        // SAFETY: the struct has the layout that the call's name promises.
        let raw = unsafe { get!(api.GetDevicePropertiesR0000(ordinal)) }?;
        // Features follow the name, as in `gfx90a:sramecc+:xnack-`. Code that names none runs with any.
        let arch = text(&raw.gcnArchName).split(':').next().unwrap_or_default().to_owned();
        // Only RDNA has waves of 32 lanes. Its cards have display outputs, and it counts its CUs in pairs.
        let is_rdna = raw.warpSize == 32;
        Ok(Properties {
            name: text(&raw.name),
            chip: Chip::Amd { arch, lanes: raw.warpSize as usize },
            memory: raw.totalGlobalMem,
            memory_kind: match raw.integrated {
                0 if is_rdna => MemoryKind::Desktop,
                0 => MemoryKind::Dedicated,
                _ => MemoryKind::Unified,
            },
            sm_count: raw.multiProcessorCount as usize * if is_rdna && counts_pairs { 2 } else { 1 },
        })
    };
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    match unsafe { (api.GetDeviceCount)(&mut count) } {
        status if status == hipErrorNoDevice => return Ok(Some(Vec::new())),
        status => api.check("GetDeviceCount", status)?,
    }
    (0..count).map(describe).collect::<Result<_>>().map(Some)
}

/// One of AMD's devices.
pub struct Hip {
    api: &'static Api,
    ordinal: c_int,
    name: String,
}

impl Hip {
    pub fn open(ordinal: usize, name: &str) -> Result<Self> {
        let api = Api::get()?.ok_or_else(|| Error::Device(NOT_INSTALLED.into()))?;
        Ok(Self { api, ordinal: ordinal as c_int, name: name.into() })
    }

    /// Runs `work` with this device current, and leaves the thread's own as it was.
    fn with<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let api = self.api;
        // SAFETY: the runtime checks ordinals.
        unsafe {
            let before = get!(api.GetDevice())?;
            if before == self.ordinal {
                return work(api);
            }
            call!(api.SetDevice(self.ordinal))?;
            let result = work(api);
            let restored = call!(api.SetDevice(before));
            result.and_then(|value| restored.map(|()| value))
        }
    }
}

fn pointer(address: Address) -> *mut c_void {
    address as *mut c_void
}

#[allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each call needs only a current device and what the trait demands of its callers"
)]
impl Driver for Hip {
    fn name(&self) -> &str {
        &self.name
    }

    fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        self.with(|api| unsafe { call!(api.MemGetInfo(&mut free, &mut total)) }).map(|()| free)
    }

    fn allocate(&self, memory: Memory, bytes: usize) -> Result<Option<Address>> {
        // Unless host memory is coherent, the device may cache it from one step to the next.
        let pinned = hipHostMallocMapped | hipHostMallocCoherent;
        let mut start = null_mut();
        self.with(|api| {
            let (call, status) = match memory {
                Memory::Device => ("Malloc", unsafe { (api.Malloc)(&mut start, bytes) }),
                Memory::Pinned => ("HostMalloc", unsafe { (api.HostMalloc)(&mut start, bytes, pinned) }),
            };
            if status == hipErrorOutOfMemory {
                Ok(None)
            } else {
                api.check(call, status).map(|()| Some(start as Address))
            }
        })
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<Handle> {
        self.with(|api| unsafe { get!(api.ModuleLoadData(image.as_ptr().cast())) }).map(Handle)
    }

    /// A kernel may use all shared memory without asking.
    unsafe fn function(&self, module: Handle, name: &CStr, _shared_bytes: u32) -> Result<Handle> {
        self.with(|api| unsafe { get!(api.ModuleGetFunction(module.0, name.as_ptr())) }).map(Handle)
    }

    fn create_stream(&self) -> Result<Handle> {
        self.with(|api| unsafe { get!(api.StreamCreateWithFlags(hipStreamNonBlocking)) }).map(Handle)
    }

    fn create_event(&self, sleeps: bool) -> Result<Handle> {
        let flags = hipEventDisableTiming | if sleeps { hipEventBlockingSync } else { 0 };
        self.with(|api| unsafe { get!(api.EventCreateWithFlags(flags)) }).map(Handle)
    }

    unsafe fn destroy(&self, object: Object) -> Result<()> {
        self.with(|api| unsafe {
            match object {
                Object::Allocation(Memory::Device, address) => call!(api.Free(pointer(address))),
                Object::Allocation(Memory::Pinned, address) => call!(api.HostFree(pointer(address))),
                Object::Module(module) => call!(api.ModuleUnload(module.0)),
                Object::Stream(stream) => call!(api.StreamDestroy(stream.0)),
                Object::Event(event) => call!(api.EventDestroy(event.0)),
                Object::Graph(graph) => call!(api.GraphExecDestroy(graph.0)),
            }
        })
    }

    unsafe fn fill(&self, stream: Handle, to: Address, byte: u8, bytes: usize) -> Result<()> {
        self.with(|api| unsafe { call!(api.MemsetAsync(pointer(to), byte.into(), bytes, stream.0)) })
    }

    /// From memory that is not pinned, the runtime copies before it returns.
    unsafe fn upload(&self, stream: Handle, to: Address, bytes: &[u8]) -> Result<()> {
        let (from, count) = (bytes.as_ptr().cast(), bytes.len());
        self.with(|api| unsafe {
            call!(api.MemcpyAsync(pointer(to), from, count, hipMemcpyHostToDevice, stream.0))
        })
    }

    unsafe fn download(&self, stream: Handle, from: Address, bytes: &mut [u8]) -> Result<()> {
        let (to, count) = (bytes.as_mut_ptr().cast(), bytes.len());
        self.with(|api| unsafe {
            call!(api.MemcpyAsync(to, pointer(from), count, hipMemcpyDeviceToHost, stream.0))?;
            call!(api.StreamSynchronize(stream.0))
        })
    }

    /// HIP has no PDL.
    unsafe fn launch(&self, stream: Handle, function: Handle, grid: Grid, arguments: &[u8]) -> Result<()> {
        let Grid { blocks, threads, shared_bytes: shared, .. } = grid;
        // The runtime only reads the parameter.
        let mut parameter = arguments.as_ptr().cast_mut().cast();
        let (kernel, queue, list) = (function.0, stream.0, &raw mut parameter);
        self.with(|api| unsafe {
            call!(api.ModuleLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared,
                queue,
                list,
                null_mut()
            ))
        })
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        self.with(|api| unsafe { call!(api.StreamBeginCapture(stream.0, hipStreamCaptureModeRelaxed)) })
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        self.with(|api| unsafe {
            let mut captured = null_mut();
            call!(api.StreamEndCapture(stream.0, &mut captured))?;
            let graph = get!(api.GraphInstantiateWithFlags(captured, 0));
            (api.GraphDestroy)(captured);
            graph.map(Handle)
        })
    }

    unsafe fn replay(&self, stream: Handle, graph: Handle) -> Result<()> {
        self.with(|api| unsafe { call!(api.GraphLaunch(graph.0, stream.0)) })
    }

    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        self.with(|api| unsafe { call!(api.EventRecord(event.0, stream.0)) })
    }

    unsafe fn wait_for_event(&self, event: Handle) -> Result<()> {
        self.with(|api| unsafe { call!(api.EventSynchronize(event.0)) })
    }

    unsafe fn wait_for_stream(&self, stream: Handle) -> Result<()> {
        self.with(|api| unsafe { call!(api.StreamSynchronize(stream.0)) })
    }
}
