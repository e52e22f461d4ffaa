//! Safe handles over the CUDA driver, which is loaded at run time.

mod memory;
mod stream;

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};
use gruffle_core::{Error, Result};

pub use memory::{Address, Buffer, Pinned};
pub use stream::{Event, Function, Graph, Stream};

/// Calls the driver. A failure becomes an error that names the call.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($name), cudarc::driver::sys::$name($($argument),*))
    };
}

/// The same for a call that writes its result through its first argument.
macro_rules! get {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let mut result = std::mem::MaybeUninit::uninit();
        $crate::driver::call!($name(result.as_mut_ptr(), $($argument),*)).map(|()| result.assume_init())
    }};
}
use {call, get};

fn check(call: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = MaybeUninit::uninit();
    // SAFETY: on success the driver gives a static C string.
    let meaning = unsafe {
        match sys::cuGetErrorString(status, text.as_mut_ptr()) {
            CUresult::CUDA_SUCCESS => CStr::from_ptr(text.assume_init()).to_string_lossy().into_owned(),
            _ => format!("error {}", status as u32),
        }
    };
    Err(Error::Device(format!("the NVIDIA driver reports: {meaning} (in {call})")))
}

/// The CUDA version that the driver supports (12080 for 12.8). Starts the driver, once.
pub fn version() -> Result<u32> {
    static STARTED: LazyLock<std::result::Result<u32, String>> = LazyLock::new(|| {
        // SAFETY: the library is there before any of its functions is called.
        let version = unsafe {
            if !sys::is_culib_present() {
                return Err("no NVIDIA driver is installed".into());
            }
            call!(cuInit(0)).and_then(|()| get!(cuDriverGetVersion()))
        };
        version.map(i32::cast_unsigned).map_err(|error| error.to_string())
    });
    STARTED.clone().map_err(Error::Device)
}

/// What the driver says of a device.
#[derive(Clone, Debug)]
pub struct Properties {
    pub name: String,
    pub compute_capability: (u32, u32),
    pub memory: usize,
    pub multiprocessors: usize,
}

/// Every device, by ordinal.
pub fn properties() -> Result<Vec<Properties>> {
    version()?;
    // SAFETY: the driver has started, and the name's buffer is as long as is claimed.
    unsafe {
        let describe = |ordinal| {
            let device = get!(cuDeviceGet(ordinal))?;
            let attribute = |which| get!(cuDeviceGetAttribute(which, device)).map(i32::cast_unsigned);
            let mut name = [0; 256];
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            Ok(Properties {
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                compute_capability: (
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                ),
                memory: get!(cuDeviceTotalMem_v2(device))?,
                multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            })
        };
        (0..get!(cuDeviceGetCount())?).map(describe).collect()
    }
}

/// A device's primary context, which the CUDA runtime and other libraries in the process share.
pub struct Context {
    raw: sys::CUcontext,
    device: sys::CUdevice,
    name: String,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(ordinal: usize, name: &str) -> Result<Arc<Self>> {
        version()?;
        // SAFETY: the driver has started.
        unsafe {
            let device = get!(cuDeviceGet(ordinal as i32))?;
            Ok(Arc::new(Self { raw: get!(cuDevicePrimaryCtxRetain(device))?, device, name: name.into() }))
        }
    }

    /// Runs `work` with this context current, and leaves the thread's own as it was.
    fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained, and each push has its pop.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.raw))?;
            let result = work();
            let popped = get!(cuCtxPopCurrent_v2());
            result.and_then(|value| popped.map(|_| value))
        }
    }

    /// Frees something. After a fault the driver refuses, and the process has nothing better to do than go on.
    fn release(&self, free: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.with(free) {
            tracing::debug!("{error}");
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this matches the retain, and every handle that needs the context holds it.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}
