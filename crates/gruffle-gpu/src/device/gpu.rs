//! An open GPU, as a back end.

use std::sync::Arc;
use std::thread;

use gruffle_core::split::{ExpertCache, HostExperts, Partition, PartitionBackend, Runner, Usage};
use gruffle_core::{Backend, Executable, Limits, Precision, Program, Result};

use super::bus::Bus;
use super::self_test;
use crate::compiler::Compile;
use crate::driver::Driver;
use crate::kernel::Library;
use crate::memory::{driver_bytes, usage};
use crate::runtime::{GpuExecutable, GpuRunner};
use crate::target::Target;
use crate::threads;

/// An open GPU. Clones share its compiled kernels.
#[derive(Clone)]
pub struct Gpu {
    description: String,
    pub(crate) library: Arc<Library>,
    target: Target,
    fusion: bool,
}

impl Gpu {
    /// The device behind any driver. The compiler makes what that driver loads, and `target` describes the device.
    pub fn new(
        description: String,
        driver: impl Driver + 'static,
        compiler: impl Compile + 'static,
        target: Target,
    ) -> Self {
        let library = Arc::new(Library::new(Arc::new(driver), Box::new(compiler), target));
        Self { description, library, target, fusion: true }
    }

    /// Sets whether ops are fused. Without fusion, each op is a kernel of its own.
    pub fn with_fusion(self, fusion: bool) -> Self {
        Self { fusion, ..self }
    }

    /// Cuts work up as for a device with so many SMs. Any number gives right results.
    pub fn with_sm_count(self, sm_count: usize) -> Self {
        Self { target: Target { sm_count: sm_count.max(1), ..self.target }, ..self }
    }

    /// What the GPU's kernels are compiled for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The compiler in use.
    pub fn compiler(&self) -> &dyn Compile {
        &*self.library.compiler
    }

    /// The bytes that a [`Usage`] may come to: those that are free, and the part that the driver has already taken.
    pub fn capacity(&self) -> Result<usize> {
        Ok(self.library.context.free_memory()? + driver_bytes(&self.target))
    }

    /// The link from the host to the GPU.
    pub fn bus(&self) -> Bus {
        Bus::to(&self.library.context)
    }

    /// Compiles and launches a GEMM, a GEMV and both attention kernels, and compares them with the reference.
    pub fn self_test(&self) -> Result<()> {
        self_test::run(self)
    }

    /// Loads a program with only a cache of its experts. Meanwhile `load_host` loads what computes the misses.
    pub fn load_cached(
        &self,
        program: &Program,
        limits: Limits,
        cache: ExpertCache,
        load_host: impl FnOnce() -> Result<Box<dyn HostExperts>> + Send,
    ) -> Result<Box<dyn Executable>> {
        let (executable, host) = thread::scope(|scope| {
            let host = scope.spawn(load_host);
            (self.executable(&Partition::cached(program, cache), limits), threads::join(host))
        });
        Ok(Box::new(executable?.with_host_experts(host?)?))
    }

    fn executable(&self, partition: &Partition, limits: Limits) -> Result<GpuExecutable> {
        GpuExecutable::load(&self.library, &self.target, partition, limits, self.fusion)
    }
}

impl Backend for Gpu {
    fn describe(&self) -> String {
        self.description.clone()
    }

    fn precision(&self) -> Precision {
        if self.target.has.f16_activations { Precision::F16 } else { Precision::Int8 }
    }

    fn load(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        Ok(Box::new(self.executable(&Partition::whole(program), limits)?))
    }
}

impl PartitionBackend for Gpu {
    fn usage(&self, partition: &Partition, limits: Limits) -> Result<Usage> {
        usage(partition, &limits, self.fusion, &self.target)
    }

    fn load_partition(&self, partition: &Partition, limits: Limits) -> Result<Box<dyn Runner>> {
        Ok(Box::new(GpuRunner::new(self.executable(partition, limits)?)))
    }
}
