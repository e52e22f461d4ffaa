//! The part of `hip_runtime_api.h` that is used. A test compares all of it with ROCm's headers.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, reason = "the names are the header's")]

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

use crate::loader::functions::functions;

pub type hipError_t = c_uint;
pub type hipMemcpyKind = c_uint;
pub type hipStreamCaptureMode = c_uint;
pub type hipEvent_t = *mut c_void;
pub type hipFunction_t = *mut c_void;
pub type hipGraph_t = *mut c_void;
pub type hipGraphExec_t = *mut c_void;
pub type hipModule_t = *mut c_void;
pub type hipStream_t = *mut c_void;

macro_rules! constants {
    ($($name:ident = $value:literal,)*) => {
        $(pub const $name: c_uint = $value;)*
        pub const CONSTANTS: &[(&str, c_uint)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    hipSuccess = 0,
    hipErrorOutOfMemory = 2,
    hipErrorNoDevice = 100,
    hipEventBlockingSync = 1,
    hipEventDisableTiming = 2,
    hipHostMallocMapped = 2,
    hipHostMallocCoherent = 0x4000_0000,
    hipMemcpyHostToDevice = 1,
    hipMemcpyDeviceToHost = 2,
    hipStreamCaptureModeRelaxed = 2,
    hipStreamNonBlocking = 1,
}

/// The first layout of a device's properties. Later releases have others, and keep this one as it is.
#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C)]
pub struct hipDeviceProp_tR0000 {
    pub name: [u8; 256],
    pub totalGlobalMem: usize,
    _before_warp_size: [u8; 12],
    pub warpSize: c_int,
    _before_multiprocessors: [u8; 56],
    pub multiProcessorCount: c_int,
    _before_arch_name: [u8; 56],
    pub gcnArchName: [u8; 256],
    pub integrated: c_int,
    _rest: [u8; 136],
}

functions! {
    /// The one function that even a runtime which is too old has.
    pub struct Greeting {
        fn RuntimeGetVersion(*mut c_int) -> hipError_t;
    }
}

functions! {
    pub struct Api {
        fn GetErrorString(hipError_t) -> *const c_char;
        fn GetDeviceCount(*mut c_int) -> hipError_t;
        fn GetDevicePropertiesR0000(*mut hipDeviceProp_tR0000, c_int) -> hipError_t;
        fn GetDevice(*mut c_int) -> hipError_t;
        fn SetDevice(c_int) -> hipError_t;

        fn MemGetInfo(*mut usize, *mut usize) -> hipError_t;
        fn Malloc(*mut *mut c_void, usize) -> hipError_t;
        fn Free(*mut c_void) -> hipError_t;
        fn HostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
        fn HostFree(*mut c_void) -> hipError_t;
        fn MemsetAsync(*mut c_void, c_int, usize, hipStream_t) -> hipError_t;
        fn MemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t) -> hipError_t;

        fn ModuleLoadData(*mut hipModule_t, *const c_void) -> hipError_t;
        fn ModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char) -> hipError_t;
        fn ModuleUnload(hipModule_t) -> hipError_t;
        fn ModuleLaunchKernel(
            hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
            *mut *mut c_void, *mut *mut c_void,
        ) -> hipError_t;

        fn StreamCreateWithFlags(*mut hipStream_t, c_uint) -> hipError_t;
        fn StreamSynchronize(hipStream_t) -> hipError_t;
        fn StreamDestroy(hipStream_t) -> hipError_t;
        fn EventCreateWithFlags(*mut hipEvent_t, c_uint) -> hipError_t;
        fn EventRecord(hipEvent_t, hipStream_t) -> hipError_t;
        fn EventSynchronize(hipEvent_t) -> hipError_t;
        fn EventDestroy(hipEvent_t) -> hipError_t;

        fn StreamBeginCapture(hipStream_t, hipStreamCaptureMode) -> hipError_t;
        fn StreamEndCapture(hipStream_t, *mut hipGraph_t) -> hipError_t;
        fn GraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong) -> hipError_t;
        fn GraphDestroy(hipGraph_t) -> hipError_t;
        fn GraphLaunch(hipGraphExec_t, hipStream_t) -> hipError_t;
        fn GraphExecDestroy(hipGraphExec_t) -> hipError_t;
    }
}
