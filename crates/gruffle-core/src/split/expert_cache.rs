//! What a GPU and the CPU agree on, where the GPU holds only a cache of a model's experts.

use crate::program::{Mixture, Op, Program, Value};

/// A cache of experts on a GPU. All of them lie in host memory, and the CPU computes those that the cache lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertCache {
    /// How many of the first layers have their experts cached. The GPU holds all experts of the others.
    pub layers: usize,
    /// The cache's size on the GPU.
    pub bytes: usize,
    /// The speeds by which a long step shares its misses between the bus and the CPU.
    pub rates: HostRates,
}

/// What the host gets through in a second. These are estimates and not timed, so that a run repeats step for step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostRates {
    /// The bytes that the bus carries to the GPU.
    pub bus_bytes: u64,
    /// The bytes of weights that the CPU reads.
    pub read_bytes: u64,
    /// The weights that the CPU multiplies by.
    pub products: u64,
}

impl ExpertCache {
    /// The mixtures whose experts are cached, in order. One of an unusual form stays whole on the GPU.
    pub fn mixtures(self, program: &Program) -> Vec<Mixture> {
        let is_cached = |&value: &Value| program.layer_of(value).is_some_and(|layer| layer < self.layers);
        let values = program.ops().map(|(value, _)| value).filter(is_cached);
        values.filter_map(|value| Mixture::ending_in(program, value)).collect()
    }

    /// The program without any ops but the cached mixtures' matmuls and scales, whose weights the CPU needs.
    pub fn host_program(self, program: &Program) -> Program {
        let routes = Vec::from_iter(self.mixtures(program).iter().map(|mixture| mixture.route));
        program.keeping(|value| match program.op(value) {
            Op::ExpertMatmul { route, .. } | Op::ExpertScale { route, .. } => routes.contains(&route),
            _ => false,
        })
    }
}

/// An assignment of a token to an expert that the cache lacks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Miss {
    /// The token's row in the step.
    pub token: usize,
    /// The expert's index in its mixture.
    pub expert: usize,
    /// The routing weight.
    pub weight: f32,
}

/// Computes a cache's misses. It is called while the GPU waits, so it must never call the GPU's driver.
pub trait HostExperts: Send {
    /// Writes the row of each token that has a miss, with the weighted sum of those experts' results.
    ///
    /// `mixture` is an index into [`ExpertCache::mixtures`]. The rows of `inputs` and `sums` have no padding.
    fn compute(&mut self, mixture: usize, misses: &mut [Miss], inputs: &[f32], sums: &mut [f32]);
}
