//! NVIDIA's driver, which is loaded at run time.

use std::ffi::{CStr, c_char, c_uint};
use std::mem::MaybeUninit;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{LazyLock, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*, CUresult};
use gruffle_core::{Error, Result};
use libloading::Library;

use super::api::{Address, Driver, Grid, Handle, Memory, Object};
use crate::loader;
use crate::target::{Chip, MemoryKind, Properties};

pub const NOT_INSTALLED: &str = "no NVIDIA driver is installed";

/// The driver's library. A toolkit's `libcuda.so` is a stub to link against, so only the name with a version will do.
fn library() -> Option<&'static Library> {
    const NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    static LIBRARY: LazyLock<Option<&Library>> = LazyLock::new(|| loader::load(Path::new(NAME)).ok());
    *LIBRARY
}

/// A function that cudarc declares. Its `CUresult` is an enum without the codes of newer drivers, so calling it
/// through cudarc would be undefined behaviour whenever one of those came back.
trait Declared {
    /// The function's type with an integer for its status.
    type Raw: Copy;
}

macro_rules! declared {
    ($(($($parameter:ident),*)),*) => {$(
        impl<$($parameter),*> Declared for unsafe fn($($parameter),*) -> CUresult {
            type Raw = unsafe extern "C" fn($($parameter),*) -> c_uint;
        }
    )*};
}
declared!((A), (A, B), (A, B, C), (A, B, C, D));

/// The driver's function of this name, with the type of cudarc's.
///
/// # Safety
/// `found` serves this name alone.
unsafe fn function<F: Declared>(_: F, name: &str, found: &OnceLock<Option<Handle>>) -> Result<F::Raw> {
    // SAFETY: the caller's promises. A handle holds a pointer to a function as well as any other.
    unsafe {
        let look_up = || library()?.get(name).ok().map(|symbol| Handle(*symbol));
        let missing = || Error::Device(format!("the NVIDIA driver lacks {name}: update it to 525 or later"));
        Ok(std::mem::transmute_copy(&found.get_or_init(look_up).ok_or_else(missing)?.0))
    }
}

/// Calls the driver, and gives its status.
macro_rules! status {
    (@infer $argument:expr) => { _ };
    ($name:ident($($argument:expr),* $(,)?)) => {{
        static FOUND: OnceLock<Option<Handle>> = OnceLock::new();
        let declared: unsafe fn($(status!(@infer $argument)),*) -> CUresult = sys::$name;
        function(declared, stringify!($name), &FOUND).map(|function| function($($argument),*))
    }};
}

/// Calls the driver. A failure becomes an error that names the call.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        status!($name($($argument),*)).and_then(|status| check(stringify!($name), status))
    };
}

/// Calls a function of the driver that writes its result through its first argument, and gives that result.
macro_rules! get {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let mut result = MaybeUninit::uninit();
        call!($name(result.as_mut_ptr(), $($argument),*)).map(|()| result.assume_init())
    }};
}

fn check(call: &str, status: c_uint) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS as c_uint {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: this is the function's declaration, and it gives a static C string for each status that it knows.
    let meaning = unsafe {
        type GetErrorString = unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint;
        let get = library().and_then(|library| library.get::<GetErrorString>("cuGetErrorString").ok());
        match get.map(|get| get(status, &mut text)) {
            Some(0) => CStr::from_ptr(text).to_string_lossy().into_owned(),
            _ => format!("error {status}"),
        }
    };
    Err(Error::Device(format!("the NVIDIA driver reports: {meaning} (in {call})")))
}

/// Starts the driver, once, and gives its status.
fn start() -> Result<c_uint> {
    static STATUS: LazyLock<Result<c_uint, String>> = LazyLock::new(|| {
        library().ok_or(NOT_INSTALLED)?;
        // SAFETY: this call has no demands.
        unsafe { status!(cuInit(0)) }.map_err(|error| error.to_string())
    });
    STATUS.clone().map_err(Error::Device)
}

/// The CUDA version that the driver supports (12080 for 12.8). Starts the driver.
pub fn version() -> Result<u32> {
    check("cuInit", start()?)?;
    // SAFETY: the driver has started.
    unsafe { get!(cuDriverGetVersion()) }.map(i32::cast_unsigned)
}

/// The properties of each of NVIDIA's devices, by ordinal, or `None` if no driver is installed.
pub fn properties() -> Result<Option<Vec<Properties>>> {
    if library().is_none() {
        return Ok(None);
    }
    if start()? == CUresult::CUDA_ERROR_NO_DEVICE as c_uint {
        return Ok(Some(Vec::new()));
    }
    version()?;
    // SAFETY: the driver has started, and the name's buffer is as long as is claimed.
    unsafe {
        let describe = |ordinal| {
            let device = get!(cuDeviceGet(ordinal))?;
            let attribute = |which| get!(cuDeviceGetAttribute(which, device)).map(i32::cast_unsigned);
            let mut name = [0; 256];
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            // The driver limits how long kernels run on a card that draws a desktop.
            let has_watchdog = attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0;
            Ok(Properties {
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                chip: Chip::Nvidia(
                    10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                        + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                ),
                memory: get!(cuDeviceTotalMem_v2(device))?,
                memory_kind: match attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? {
                    0 if has_watchdog => MemoryKind::Desktop,
                    0 => MemoryKind::Dedicated,
                    _ => MemoryKind::Unified,
                },
                sm_count: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            })
        };
        (0..get!(cuDeviceGetCount())?).map(describe).collect::<Result<_>>().map(Some)
    }
}

/// A device's primary context, which the CUDA runtime and other libraries in the process share.
pub struct Cuda {
    context: Handle,
    device: sys::CUdevice,
    name: String,
}

impl Cuda {
    pub fn open(ordinal: usize, name: &str) -> Result<Self> {
        version()?;
        // SAFETY: the driver has started.
        unsafe {
            let device = get!(cuDeviceGet(ordinal as i32))?;
            let context = Handle(get!(cuDevicePrimaryCtxRetain(device))?.cast());
            Ok(Self { context, device, name: name.into() })
        }
    }

    /// Runs `work` with this context current, and leaves the thread's own as it was.
    fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained, and each push has its pop.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.context.0.cast()))?;
            let result = work();
            let popped = get!(cuCtxPopCurrent_v2());
            result.and_then(|value| popped.map(|_| value))
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // SAFETY: this matches the retain, and every handle that needs the context holds it.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

#[allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each call needs only a current context and what the trait demands of its callers"
)]
impl Driver for Cuda {
    fn name(&self) -> &str {
        &self.name
    }

    fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        self.with(|| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }).map(|()| free)
    }

    fn allocate(&self, memory: Memory, bytes: usize) -> Result<Option<Address>> {
        self.with(|| unsafe {
            let (mut on_device, mut on_host) = (0, null_mut());
            let (call, status) = match memory {
                Memory::Device => ("cuMemAlloc", status!(cuMemAlloc_v2(&mut on_device, bytes))?),
                Memory::Pinned => (
                    "cuMemHostAlloc",
                    status!(cuMemHostAlloc(&mut on_host, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))?,
                ),
            };
            if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_uint {
                return Ok(None);
            }
            check(call, status)?;
            Ok(Some(if memory == Memory::Device { on_device } else { on_host as Address }))
        })
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<Handle> {
        self.with(|| unsafe { Ok(Handle(get!(cuModuleLoadData(image.as_ptr().cast()))?.cast())) })
    }

    unsafe fn function(&self, module: Handle, name: &CStr, shared_bytes: u32) -> Result<Handle> {
        self.with(|| unsafe {
            let function = get!(cuModuleGetFunction(module.0.cast(), name.as_ptr()))?;
            let set = |attribute, value| call!(cuFuncSetAttribute(function, attribute, value));
            set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes.cast_signed())?;
            // Kernels can share an SM only if they divide its L1 cache alike.
            set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            Ok(Handle(function.cast()))
        })
    }

    fn create_stream(&self) -> Result<Handle> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        self.with(|| unsafe { Ok(Handle(get!(cuStreamCreate(flags))?.cast())) })
    }

    fn create_event(&self, sleeps: bool) -> Result<Handle> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        let flags = CU_EVENT_DISABLE_TIMING as u32 | if sleeps { CU_EVENT_BLOCKING_SYNC as u32 } else { 0 };
        self.with(|| unsafe { Ok(Handle(get!(cuEventCreate(flags))?.cast())) })
    }

    unsafe fn destroy(&self, object: Object) -> Result<()> {
        self.with(|| unsafe {
            match object {
                Object::Allocation(Memory::Device, address) => call!(cuMemFree_v2(address)),
                Object::Allocation(Memory::Pinned, address) => call!(cuMemFreeHost(address as *mut _)),
                Object::Module(module) => call!(cuModuleUnload(module.0.cast())),
                Object::Stream(stream) => call!(cuStreamDestroy_v2(stream.0.cast())),
                Object::Event(event) => call!(cuEventDestroy_v2(event.0.cast())),
                Object::Graph(graph) => call!(cuGraphExecDestroy(graph.0.cast())),
            }
        })
    }

    unsafe fn fill(&self, stream: Handle, to: Address, byte: u8, bytes: usize) -> Result<()> {
        self.with(|| unsafe { call!(cuMemsetD8Async(to, byte, bytes, stream.0.cast())) })
    }

    unsafe fn upload(&self, stream: Handle, to: Address, bytes: &[u8]) -> Result<()> {
        let (from, count) = (bytes.as_ptr().cast(), bytes.len());
        self.with(|| unsafe { call!(cuMemcpyHtoDAsync_v2(to, from, count, stream.0.cast())) })
    }

    unsafe fn download(&self, stream: Handle, from: Address, bytes: &mut [u8]) -> Result<()> {
        let (to, count) = (bytes.as_mut_ptr().cast(), bytes.len());
        self.with(|| unsafe {
            call!(cuMemcpyDtoHAsync_v2(to, from, count, stream.0.cast()))?;
            call!(cuStreamSynchronize(stream.0.cast()))
        })
    }

    unsafe fn launch(&self, stream: Handle, function: Handle, grid: Grid, arguments: &[u8]) -> Result<()> {
        // This attribute is what turns PDL on.
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: stream.0.cast(),
            attrs: &mut attribute,
            numAttrs: grid.pdl.into(),
        };
        // The driver only reads the parameter.
        let mut parameter = arguments.as_ptr().cast_mut().cast();
        self.with(|| unsafe {
            call!(cuLaunchKernelEx(&config, function.0.cast(), &mut parameter, null_mut()))
        })
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        self.with(|| unsafe { call!(cuStreamBeginCapture_v2(stream.0.cast(), mode)) })
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        self.with(|| unsafe {
            let mut captured = null_mut();
            call!(cuStreamEndCapture(stream.0.cast(), &mut captured))?;
            let graph = get!(cuGraphInstantiateWithFlags(captured, 0));
            _ = call!(cuGraphDestroy(captured));
            let graph = graph?;
            call!(cuGraphUpload(graph, stream.0.cast()))
                .inspect_err(|_| _ = call!(cuGraphExecDestroy(graph)))?;
            Ok(Handle(graph.cast()))
        })
    }

    unsafe fn replay(&self, stream: Handle, graph: Handle) -> Result<()> {
        self.with(|| unsafe { call!(cuGraphLaunch(graph.0.cast(), stream.0.cast())) })
    }

    unsafe fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        self.with(|| unsafe { call!(cuEventRecord(event.0.cast(), stream.0.cast())) })
    }

    unsafe fn wait_for_event(&self, event: Handle) -> Result<()> {
        self.with(|| unsafe { call!(cuEventSynchronize(event.0.cast())) })
    }

    unsafe fn wait_for_stream(&self, stream: Handle) -> Result<()> {
        self.with(|| unsafe { call!(cuStreamSynchronize(stream.0.cast())) })
    }
}
