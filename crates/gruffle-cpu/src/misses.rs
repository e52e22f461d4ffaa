//! Computes the experts that a GPU's cache lacks.

use std::collections::HashMap;

use gruffle_core::formats::floats;
use gruffle_core::split::{ExpertCache, HostExperts, Miss, Usage};
use gruffle_core::{ExpertLinear, Limits, Mixture, Program, Result, WeightId};

use crate::elementwise::{self, each_row};
use crate::matmul::{Glu, Weights, experts};
use crate::memory::{Backing, Buffer, Disjoint, Matrix, lines};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, vectorised};

/// The most misses that are computed at once, which bounds the scratch memory.
const MAX_BATCH: usize = 1024;
/// The columns that one task adds up, and the fewest products that are worth a thread.
const TASK_COLUMNS: usize = 128;
const TASK_PRODUCTS: usize = 1 << 14;

pub struct CpuExperts<S> {
    simd: S,
    pool: Pool,
    program: Program,
    mixtures: Vec<Mixture>,
    weights: Weights,
    /// The experts' biases and scales.
    vectors: HashMap<WeightId, Vec<f32>>,
    scratch: experts::Scratch,
    batch: usize,
    buffers: Buffers,
}

/// Each of these has a row for each miss of a batch.
struct Buffers {
    inputs: Buffer<Line>,
    projected: [Buffer<Line>; 2],
    gated: Buffer<Line>,
    results: Buffer<Line>,
}

impl<S: Simd> CpuExperts<S> {
    /// Allocates everything but the matrices.
    pub fn without_weights(
        simd: S,
        pool: Pool,
        (program, limits): (&Program, Limits),
        cache: ExpertCache,
        backing: Backing,
    ) -> Result<Self> {
        let mixtures = cache.mixtures(program);
        let program = cache.host_program(program);
        let chosen = mixtures.iter().map(|mixture| mixture.experts.chosen).min().unwrap_or(1);
        let tokens = limits.tokens.min(MAX_BATCH.div_ceil(chosen));
        let batch = tokens * chosen;
        let buffer = |width: &dyn Fn(&Mixture) -> usize| {
            let widest = mixtures.iter().map(width).max().unwrap_or(0);
            Buffer::new(&[batch, lines(widest)], "activations", backing)
        };
        let projected = || buffer(&|it| program.weight(it.projections[0].weight).rows() / it.experts.count);
        let buffers = Buffers {
            inputs: buffer(&|it| program.width(it.x))?,
            projected: [projected()?, projected()?],
            gated: buffer(&|it| program.weight(it.down.weight).columns())?,
            results: buffer(&|it| program.width(it.x))?,
        };
        let vectors =
            program.ops().flat_map(|(_, op)| op.weights().small).map(|id| (id, floats(program.weight(id))));
        Ok(Self {
            simd,
            pool,
            vectors: vectors.collect(),
            weights: Weights::default(),
            scratch: experts::Scratch::new(&program, Limits { tokens, ..limits }, backing)?,
            program,
            mixtures,
            batch,
            buffers,
        })
    }

    pub fn with_weights(mut self) -> Result<Self> {
        self.weights = Weights::new(self.simd, &mut self.pool, &self.program)?;
        Ok(self)
    }

    /// What this takes once it has its weights.
    pub fn usage(&self) -> Usage {
        let Buffers { inputs, projected: [gate, up], gated, results } = &self.buffers;
        let buffers: usize = [inputs, gate, up, gated, results].into_iter().map(Buffer::bytes).sum();
        let vectors: usize = self.vectors.values().map(|vector| size_of_val(vector.as_slice())).sum();
        Usage {
            weights: Weights::bytes_for(self.simd, &self.program) + vectors,
            working: buffers + self.scratch.memory(),
            ..Usage::default()
        }
    }

    /// Leaves each miss's result in its row of `results`, without the scale of the down projection.
    fn run_experts(&mut self, mixture: usize, misses: &[Miss], all_inputs: &[f32]) {
        let Self { simd, pool, program, mixtures, weights, vectors, scratch, buffers, .. } = self;
        let (simd, program, weights, vectors) = (*simd, &*program, &*weights, &*vectors);
        let Mixture { x, experts, ref projections, glu_starts, activation, down, .. } = mixtures[mixture];
        let [width, hidden] = [program.width(x), program.weight(down.weight).columns()];
        let projected_width = program.weight(projections[0].weight).rows() / experts.count;
        let room = |width: usize| ..misses.len() * lines(width);
        let bias = |linear: ExpertLinear| linear.bias.map(|bias| vectors[&bias].as_slice());

        // One token's misses are a single row with several experts, which needs no sorting or gathering.
        let is_lone = misses.iter().all(|miss| miss.token == misses[0].token)
            && [width, hidden, projected_width].iter().all(|size| size.is_multiple_of(LANES));
        let chosen = if is_lone { misses.len() } else { 1 };
        let route = Matrix { lines: &routes(misses, chosen), width: 2 * chosen };
        let inputs = &mut buffers.inputs[..misses.len() / chosen * lines(width)];
        each_row(pool, inputs, width, |index, row| {
            elementwise::concat([&all_inputs[misses[index].token * width..][..width]], row)
        });

        let gated = &mut buffers.gated[room(hidden)];
        let is_plain = projections.len() == 2
            && projected_width == hidden
            && projections.iter().all(|it| it.scales.is_none());
        let outputs = buffers.projected.iter_mut().map(|buffer| &mut buffer[room(projected_width)]);
        let products = projections
            .iter()
            .map(|&it| experts::bank(program, weights, it.weight, experts.count, bias(it)))
            .zip(outputs)
            .collect();
        let glu = is_plain.then_some(Glu { activation, result: gated });
        experts::multiply(simd, pool, scratch, [Matrix { lines: inputs, width }, route], products, glu);
        if !is_plain {
            for (linear, buffer) in projections.iter().zip(&mut buffers.projected) {
                let Some(scales) = linear.scales else { continue };
                each_row(pool, &mut buffer[room(projected_width)], projected_width, |index, row| {
                    let scale = vectors[&scales][misses[index].expert];
                    row.iter_mut().for_each(|number| *number *= scale)
                });
            }
            let [gate, up] = [0, projections.len() - 1]
                .map(|index| Matrix { lines: &buffers.projected[index], width: projected_width });
            each_row(pool, gated, hidden, |index, row| {
                let (row, padding) = row.split_at_mut(hidden);
                padding.fill(0.0);
                let [gate, up] = [&gate.row(index)[glu_starts[0]..], &up.row(index)[glu_starts[1]..]];
                elementwise::glu(simd, gate, up, activation, row)
            });
        }

        let gated = Matrix { lines: gated, width: chosen * hidden };
        let bank = experts::bank(program, weights, down.weight, experts.count, bias(down));
        let products = vec![(bank, &mut buffers.results[room(width)])];
        experts::multiply(simd, pool, scratch, [gated, route], products, None);
    }

    /// Adds each miss's result to its token's sum. Threads take columns, so the order of the additions is fixed.
    fn add_results(&mut self, mixture: usize, misses: &[Miss], sums: &mut [f32]) {
        let (simd, Mixture { x, down, .. }) = (self.simd, &self.mixtures[mixture]);
        let width = self.program.width(*x);
        let results = Matrix { lines: &self.buffers.results, width };
        let scales = down.scales.map(|scales| &self.vectors[&scales]);
        let sums = Disjoint::new(sums);
        let tasks = width.div_ceil(TASK_COLUMNS);
        self.pool.runs(tasks, TASK_PRODUCTS.div_ceil(misses.len() * TASK_COLUMNS)..=tasks, |run| {
            let [start, end] = [run.start, run.end].map(|task| width.min(task * TASK_COLUMNS));
            for (index, &Miss { token, expert, weight }) in misses.iter().enumerate() {
                let factor = weight * scales.map_or(1.0, |scales| scales[expert]);
                // SAFETY: no other task has these columns.
                let sums = unsafe { sums.slice(token * width + start..token * width + end) };
                vectorised!(simd, {
                    for (sum, result) in sums.iter_mut().zip(&results.row(index)[start..]) {
                        *sum += factor * result;
                    }
                });
            }
        });
    }
}

impl<S: Simd> HostExperts for CpuExperts<S> {
    fn compute(&mut self, mixture: usize, misses: &mut [Miss], inputs: &[f32], sums: &mut [f32]) {
        let width = self.program.width(self.mixtures[mixture].x);
        for of_token in misses.chunk_by(|a, b| a.token == b.token) {
            sums[of_token[0].token * width..][..width].fill(0.0);
        }
        // An expert's weights are then read by one batch, or at most two.
        misses.sort_unstable_by_key(|miss| (miss.expert, miss.token));
        for batch in misses.chunks(self.batch) {
            self.run_experts(mixture, batch, inputs);
            self.add_results(mixture, batch, sums);
        }
    }
}

/// The rows of a route in which each token has so many of the misses' experts. Its weights are left at zero.
fn routes(misses: &[Miss], chosen: usize) -> Vec<Line> {
    let mut routes = vec![[0.0; LANES]; misses.len() / chosen * lines(2 * chosen)];
    for (row, misses) in routes.chunks_mut(lines(2 * chosen)).zip(misses.chunks(chosen)) {
        row.as_flattened_mut().iter_mut().zip(misses).for_each(|(to, miss)| *to = miss.expert as f32);
    }
    routes
}
