//! gruffle's GPU back end.
//!
//! At load, `plan` fuses a program into stages, `layout` allocates for them, and `weights` uploads while
//! `kernel` compiles. For each step, `step` describes the batch and `lower` lists the launches. A share
//! of a split program runs through `runner`, and its `conveyor` streams weights from host memory.
//!
//! This crate is internal. Programs use the `gruffle` crate, which pins its exact version.

mod bus;
pub mod compiler;
mod conveyor;
pub mod device;
pub mod driver;
mod executable;
mod experts;
mod kernel;
mod layout;
mod loader;
mod lower;
mod matmul;
mod plan;
mod projection;
mod recurrent;
mod resources;
mod runner;
mod self_test;
pub mod sources;
mod step;
mod target;
mod tasks;
mod tiling;
mod usage;
mod weights;

use std::sync::Arc;
use std::time::Duration;
use std::{panic, thread};

use gruffle_core::bench::{Bench, ScanSample};
use gruffle_core::split::{Partition, PartitionBackend, Runner, Usage};
use gruffle_core::{Backend, Executable, Limits, Precision, Program, Result};

pub use matmul::Matmul;
pub use recurrent::{Scan, ScanBuffers};
pub use target::{Platform, Target, Tier};
pub use usage::usage;

use compiler::Compile;
use driver::Driver;
use executable::GpuExecutable;
use kernel::Library;
use runner::GpuRunner;

/// An open GPU. Clones share its compiled kernels.
#[derive(Clone)]
pub struct Gpu {
    description: String,
    library: Arc<Library>,
    target: Target,
    fusion: bool,
}

impl Gpu {
    /// Opens `cuda:ordinal` on its best tier. [`device`] has the other ways.
    pub fn open(ordinal: usize) -> Result<Self> {
        Platform::Cuda.device(ordinal)?.open(None)
    }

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

    /// Whether ops are fused. Without, each is a kernel of its own.
    pub fn with_fusion(self, fusion: bool) -> Self {
        Self { fusion, ..self }
    }

    /// Cuts work up as for a device with so many multiprocessors. Any number gives right results.
    pub fn with_multiprocessors(self, multiprocessors: usize) -> Self {
        Self { target: Target { multiprocessors: multiprocessors.max(1), ..self.target }, ..self }
    }

    /// What its kernels are compiled for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The compiler in use.
    pub fn compiler(&self) -> &dyn Compile {
        &*self.library.compiler
    }

    /// The bytes that are free, and those that the driver has already taken of any [`usage`].
    pub fn capacity(&self) -> Result<usize> {
        Ok(self.library.context.free_memory()? + usage::driver_bytes(&self.target))
    }

    /// The bytes that the host can send it in a second.
    pub fn bus_rate(&self) -> Result<f64> {
        bus::rate(&self.library.context)
    }

    /// Compiles and launches a matmul, a matvec and attention, and compares them with the reference.
    pub fn self_test(&self) -> Result<()> {
        self_test::run(self)
    }
}

impl Backend for Gpu {
    fn describe(&self) -> String {
        self.description.clone()
    }

    fn precision(&self) -> Precision {
        if self.target.tier == Tier::Wgmma { Precision::F16 } else { Precision::Int8 }
    }

    fn load(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        Ok(Box::new(GpuExecutable::load(self, &Partition::whole(program), limits)?))
    }
}

impl Bench for Gpu {
    fn time_scan(&self, sample: &ScanSample) -> Option<Result<Duration>> {
        Some(Scan::time(self, sample))
    }
}

impl PartitionBackend for Gpu {
    fn usage(&self, share: &Partition, limits: Limits) -> Result<Usage> {
        usage(share, &limits, self.fusion, &self.target)
    }

    fn load_partition(&self, share: &Partition, limits: Limits) -> Result<Box<dyn Runner>> {
        Ok(Box::new(GpuRunner::new(GpuExecutable::load(self, share, limits)?)))
    }
}

/// Runs `work` on so many threads at once, and returns the first failure.
fn on_threads(threads: usize, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let handles: Vec<_> = (0..threads).map(|_| scope.spawn(&work)).collect();
        handles
            .into_iter()
            .try_for_each(|handle| handle.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
    })
}
