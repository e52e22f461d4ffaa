//! gruffle's CPU back end: repacked weights, int8 activations and SIMD kernels on a work-stealing thread pool.
//!
//! This crate is internal. Programs use the `gruffle` crate, which pins its exact version.

mod attention;
mod bandwidth;
mod elementwise;
mod interpreter;
mod matmul;
mod memory;
mod misses;
mod pool;
mod recurrent;
mod rope;
mod routing;
mod runner;
mod schedule;
mod simd;

use std::num::NonZeroUsize;
use std::time::Duration;
use std::{env, thread};

use gruffle_core::bench::Bench;
use gruffle_core::host::HostExecutable;
use gruffle_core::split::{ExpertCache, HostExperts, Partition, PartitionBackend, Runner, Usage};
use gruffle_core::{Backend, Error, Executable, Limits, Precision, Program, Result, Tensor, formats};

use interpreter::Interpreter;
use matmul::Weights;
use memory::Backing;
use misses::CpuExperts;
use pool::{Pool, SharedPool};
use runner::CpuRunner;
use simd::{Kernels, Simd, with_simd};

/// The environment variable that forces a set of kernels in place of the best that the processor can run.
const KERNELS_SETTING: &str = "GRUFFLE_CPU_KERNELS";
/// The limit on threads, which is more than any machine has cores and few enough to start.
const MAX_THREADS: usize = 4096;

/// The host's processor.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    threads: usize,
    kernels: Kernels,
}

impl Cpu {
    /// A back end with so many threads, or else with one for each core that the program may use.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        let threads = threads.unwrap_or_else(cores);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Device(format!("the CPU takes 1 to {MAX_THREADS} threads, not {threads}")));
        }
        let wanted = env::var_os(KERNELS_SETTING).unwrap_or_default();
        Ok(Self { threads, kernels: choose_kernels(&wanted.to_string_lossy())? })
    }

    /// This back end with each set of kernels that the processor can run, the fastest first.
    pub fn with_each_kernel_set(self) -> impl Iterator<Item = Self> {
        Kernels::available().into_iter().map(move |kernels| Self { kernels, ..self })
    }

    /// The number of threads that the back end computes on.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Loads programs that take turns, such as a model and its draft model, on the same threads.
    pub fn load_together(&self, programs: &[(&Program, Limits)]) -> Result<Vec<Box<dyn Executable>>> {
        let pool = SharedPool::new(self.threads)?;
        programs.iter().map(|&(program, limits)| self.load_on(pool.clone(), program, limits)).collect()
    }

    /// Loads the experts that a GPU caches, to compute those that it lacks.
    pub fn load_experts(
        &self,
        program: &Program,
        limits: Limits,
        cache: ExpertCache,
    ) -> Result<Box<dyn HostExperts>> {
        check_formats(program)?;
        with_simd!(self.kernels, simd => {
            let pool = Pool::new(self.threads)?;
            let experts = CpuExperts::without_weights(simd, pool, (program, limits), cache, Backing::Mapped)?;
            Ok(Box::new(experts.with_weights()?))
        })
    }

    /// The most memory that [`Self::load_experts`] would take. This is a dry run, which takes none.
    pub fn experts_usage(&self, program: &Program, limits: Limits, cache: ExpertCache) -> Result<Usage> {
        check_formats(program)?;
        with_simd!(self.kernels, simd => {
            let pool = Pool::new(1)?;
            Ok(CpuExperts::without_weights(simd, pool, (program, limits), cache, Backing::DryRun)?.usage())
        })
    }

    fn load_on(&self, pool: SharedPool, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        with_simd!(self.kernels, simd => {
            Ok(Box::new(HostExecutable::new(interpreter(simd, pool, program, limits)?, program, limits, 1)))
        })
    }
}

fn interpreter<S: Simd>(
    simd: S,
    pool: SharedPool,
    program: &Program,
    limits: Limits,
) -> Result<Interpreter<S>> {
    check_formats(program)?;
    Interpreter::without_weights(simd, pool, program, limits, Backing::Mapped)?.with_weights(program)
}

/// Counts physical cores. SMT siblings share their multipliers and their path to memory, which one thread keeps
/// busy.
fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get).min(num_cpus::get_physical())
}

fn choose_kernels(wanted: &str) -> Result<Kernels> {
    let wanted = wanted.trim();
    let available = Kernels::available();
    let found =
        available.iter().find(|kernels| wanted.is_empty() || kernels.name().eq_ignore_ascii_case(wanted));
    found.copied().ok_or_else(|| {
        let names: Vec<_> = available.iter().map(|kernels| kernels.name()).collect();
        let names = names.join(", ");
        Error::Device(format!("{KERNELS_SETTING} is `{wanted}`, but this processor runs only {names}"))
    })
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        let plural = if self.threads == 1 { "" } else { "s" };
        format!("CPU ({} thread{plural}, {} kernels)", self.threads, self.kernels.name())
    }

    fn precision(&self) -> Precision {
        Precision::Int8
    }

    fn load(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        self.load_on(SharedPool::new(self.threads)?, program, limits)
    }
}

impl Bench for Cpu {
    fn time_read(&self, bytes: usize) -> Result<Duration> {
        let mut pool = Pool::new(self.threads)?;
        with_simd!(self.kernels, simd => bandwidth::time_read(simd, &mut pool, bytes))
    }
}

impl PartitionBackend for Cpu {
    fn usage(&self, Partition { program, .. }: &Partition, limits: Limits) -> Result<Usage> {
        check_formats(program)?;
        with_simd!(self.kernels, simd => {
            let usage = Interpreter::without_weights(simd, SharedPool::new(1)?, program, limits, Backing::DryRun)?.usage();
            Ok(Usage { weights: usage.weights + Weights::bytes_for(simd, program), ..usage })
        })
    }

    fn load_partition(&self, partition: &Partition, limits: Limits) -> Result<Box<dyn Runner>> {
        with_simd!(self.kernels, simd => {
            let interpreter = interpreter(simd, SharedPool::new(self.threads)?, &partition.program, limits)?;
            Ok(Box::new(CpuRunner { interpreter, partition: partition.clone() }))
        })
    }
}

fn check_formats(program: &Program) -> Result<()> {
    let unknown = program.weights().iter().find(|weight| !formats::SUPPORTED.contains(&weight.kind));
    match unknown {
        Some(Tensor { name, kind, .. }) => {
            Err(Error::Unsupported(format!("tensor {name} has the unsupported type {kind}")))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_chosen_by_name() {
        assert_eq!(choose_kernels(" Portable\r").unwrap().name(), "portable");
        let refusal = choose_kernels("mmx").unwrap_err().to_string();
        assert!(refusal.contains("is `mmx`, but this processor runs only"), "{refusal}");
    }
}
