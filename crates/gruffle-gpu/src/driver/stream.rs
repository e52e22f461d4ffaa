//! Giving the device work, and waiting for it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute::*};
use gruffle_core::Result;

use super::{Address, Buffer, Context, call, get};

/// The driver's handles may be used from any thread.
macro_rules! thread_safe {
    ($($handle:ty),*) => {$(
        // SAFETY: see above.
        unsafe impl Send for $handle {}
        // SAFETY: see above.
        unsafe impl Sync for $handle {}
    )*};
}
thread_safe!(Function, Stream, Event, Graph);

/// A loaded kernel, with the size of its blocks.
pub struct Function {
    context: Arc<Context>,
    module: sys::CUmodule,
    raw: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
}

impl Function {
    /// Loads the kernel `name` from a cubin that the compiler made.
    pub fn load(
        context: &Arc<Context>,
        image: &[u8],
        name: &str,
        threads: usize,
        shared_bytes: usize,
    ) -> Result<Self> {
        let name = std::ffi::CString::new(name).expect("a kernel's name is an identifier");
        let (threads, shared_bytes) = (threads as u32, shared_bytes as u32);
        // SAFETY: the context is current, and the image is whole.
        context.with(|| unsafe {
            let module = get!(cuModuleLoadData(image.as_ptr().cast()))?;
            let mut function =
                Self { context: context.clone(), module, raw: null_mut(), threads, shared_bytes };
            function.raw = get!(cuModuleGetFunction(module, name.as_ptr()))?;
            let set = |attribute, value| call!(cuFuncSetAttribute(function.raw, attribute, value));
            set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes.cast_signed())?;
            // Kernels can share a multiprocessor only if they divide its L1 cache alike.
            set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            Ok(function)
        })
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: this is the module's only owner.
        self.context.release(|| unsafe { call!(cuModuleUnload(self.module)) });
    }
}

/// A queue of work. Dropping one of our own waits for it, so it must be dropped before what its work uses.
pub struct Stream {
    context: Arc<Context>,
    raw: sys::CUstream,
    owned: bool,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current.
        let raw = context.with(|| unsafe { get!(cuStreamCreate(flags)) })?;
        Ok(Self { context: context.clone(), raw, owned: true })
    }

    /// # Safety
    /// `raw` is null or a stream of the context, and outlives the result.
    pub unsafe fn borrowed(context: &Arc<Context>, raw: *mut c_void) -> Self {
        Self { context: context.clone(), raw: raw.cast(), owned: false }
    }

    pub fn fill(&self, buffer: &Buffer, byte: u8) -> Result<()> {
        // SAFETY: the range is the buffer's own.
        self.context
            .with(|| unsafe { call!(cuMemsetD8Async(buffer.address(), byte, buffer.bytes(), self.raw)) })
    }

    /// # Safety
    /// The device has room at `to`. If `bytes` are pinned, they stay as they are until the copy is done.
    pub unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise. The driver takes other memory in before it returns.
        self.context
            .with(|| unsafe { call!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.raw)) })
    }

    /// Copies after all earlier work, and waits. The driver refuses a range that is not allocated.
    pub fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        let (to, count) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: the bytes stay borrowed until the copy is done.
        self.context.with(|| unsafe { call!(cuMemcpyDtoHAsync_v2(to, from, count, self.raw)) })?;
        self.wait()
    }

    /// With `early`, the kernel may start once the one before has allowed it, and waits for that one itself.
    ///
    /// # Safety
    /// `arguments` are the kernel's one parameter, and what they point to is valid until it has run.
    pub unsafe fn launch(
        &self,
        function: &Function,
        blocks: u32,
        arguments: &[u8],
        early: bool,
    ) -> Result<()> {
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: function.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes,
            hStream: self.raw,
            attrs: &mut attribute,
            numAttrs: early.into(),
        };
        let mut parameter = arguments.as_ptr().cast_mut().cast();
        // SAFETY: the caller's promise. The driver only reads the parameter.
        self.context
            .with(|| unsafe { call!(cuLaunchKernelEx(&config, function.raw, &mut parameter, null_mut())) })
    }

    /// Records what `work` queues, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // Other threads may be loading other models.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the capture is ended and its graph destroyed, whatever fails in between.
        self.context.with(|| unsafe {
            call!(cuStreamBeginCapture_v2(self.raw, mode))?;
            let (queued, mut captured) = (work(), null_mut());
            let ended = call!(cuStreamEndCapture(self.raw, &mut captured));
            let raw = queued.and(ended).and_then(|()| get!(cuGraphInstantiateWithFlags(captured, 0)));
            sys::cuGraphDestroy(captured);
            let graph = Graph { context: self.context.clone(), raw: raw? };
            call!(cuGraphUpload(graph.raw, self.raw))?;
            Ok(graph)
        })
    }

    /// # Safety
    /// As for each launch that the graph captured.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.with(|| unsafe { call!(cuGraphLaunch(graph.raw, self.raw)) })
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.with(|| unsafe { call!(cuEventRecord(event.raw, self.raw)) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        self.context.with(|| unsafe { call!(cuStreamSynchronize(self.raw)) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: this is the stream's only owner.
            self.context.release(|| self.wait().and(unsafe { call!(cuStreamDestroy_v2(self.raw)) }));
        }
    }
}

/// A point in a stream.
pub struct Event {
    context: Arc<Context>,
    raw: sys::CUevent,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the context is current.
        Ok(Self { context: context.clone(), raw: context.with(|| unsafe { get!(cuEventCreate(flags)) })? })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        self.context.with(|| unsafe { call!(cuEventSynchronize(self.raw)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the event's only owner.
        self.context.release(|| unsafe { call!(cuEventDestroy_v2(self.raw)) });
    }
}

/// Captured work, ready to run again and again.
pub struct Graph {
    context: Arc<Context>,
    raw: sys::CUgraphExec,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the graph's only owner.
        self.context.release(|| unsafe { call!(cuGraphExecDestroy(self.raw)) });
    }
}
