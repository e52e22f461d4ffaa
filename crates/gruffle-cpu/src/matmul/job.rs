//! Several matmuls as one job of the pool, whose tasks are their panels for each block of tokens.

use std::ops::Range;

use gruffle_core::Activation;

use super::rounded::Rounded;
use super::task::Task;
use super::tiling::{STREAMED_TOKENS, TOKEN_BLOCK};
use super::weights::Panels;
use crate::elementwise;
use crate::memory::{Disjoint, Matrix};
use crate::pool::Pool;
use crate::simd::{Line, Simd};

/// Below this many bytes of weights times tokens, a thread is not worth calling.
const MIN_THREAD_WORK: usize = 1 << 15;
/// The panels of a prompt's experts differ widely in their tokens, so each thread takes at least so many runs.
const PROMPT_RUNS: usize = 16;

/// A GLU that is fused into its gate and up matmuls. The thread that has computed a tile of both applies it while
/// they are in its cache.
pub struct Glu<'a> {
    pub activation: Activation,
    pub result: &'a mut [Line],
}

/// One product, or two and their gated unit.
pub struct Part<'a> {
    x: Matrix<'a>,
    /// The int8 tiles of `x`, if a weight is quantized. A single row is a tile of one.
    rounded: &'a [Rounded],
    first: Product<'a>,
    gated: Option<(Product<'a>, Activation, Disjoint<'a, Line>)>,
    /// The job's task number for this part's first panel. The panels of each block of tokens follow.
    start: usize,
}

struct Product<'a> {
    weight: Panels<'a>,
    result: Disjoint<'a, Line>,
}

impl<'a> Part<'a> {
    /// Adds matmuls of one input to a job. With a `glu`, they are its gate and up projections.
    pub fn push_all<'b: 'a>(
        job: &mut Vec<Self>,
        x: Matrix<'a>,
        rounded: &'a [Rounded],
        products: impl Iterator<Item = (Panels<'b>, &'b mut [Line])>,
        mut glu: Option<Glu<'b>>,
    ) {
        let mut products = products.map(|(weight, result)| Product { weight, result: Disjoint::new(result) });
        while let Some(first) = products.next() {
            let gated = glu.take().map(|Glu { activation, result }| {
                (products.next().expect("a gate has an up"), activation, Disjoint::new(result))
            });
            job.push(Self { x, rounded, first, gated, start: job.last().map_or(0, Self::end) });
        }
    }

    fn end(&self) -> usize {
        self.start + self.x.rows().div_ceil(TOKEN_BLOCK) * self.first.weight.count
    }

    fn work(&self) -> usize {
        self.first.weight.bytes.len() * self.x.rows() * (1 + usize::from(self.gated.is_some()))
    }

    fn run<S: Simd>(&self, simd: S, panels: Range<usize>, tokens: Range<usize>) {
        let multiply = |Product { weight, result }: &Product| {
            Task { simd, weight, result, panels: panels.clone(), tokens: tokens.clone() }
                .run(self.rounded, self.x)
        };
        multiply(&self.first);
        let Some((up, activation, result)) = &self.gated else { return };
        multiply(up);
        for row in tokens.map(|token| token * up.weight.count) {
            let at = || row + panels.start..row + panels.end;
            // SAFETY: these lines lie in the rectangle that this thread has just written, and no other touches.
            let (gate, up, result) =
                unsafe { (self.first.result.shared(at()), up.result.shared(at()), result.slice(at())) };
            elementwise::glu(
                simd,
                gate.as_flattened(),
                up.as_flattened(),
                *activation,
                result.as_flattened_mut(),
            );
        }
    }
}

pub fn compute<S: Simd>(simd: S, pool: &mut Pool, parts: &[Part]) {
    let Some(count) = parts.last().map(Part::end) else { return };
    let min_run = (MIN_THREAD_WORK * count).div_ceil(parts.iter().map(Part::work).sum());
    let is_prompt = parts.iter().any(|part| part.x.rows() > STREAMED_TOKENS);
    let max_run = if is_prompt { count.div_ceil(PROMPT_RUNS * pool.threads()) } else { count };
    pool.runs(count, min_run..=max_run, |mut run| {
        while !run.is_empty() {
            let part = &parts[parts.partition_point(|part| part.start <= run.start) - 1];
            let index = run.start - part.start;
            let all_panels = part.first.weight.count;
            let (token, panel) = (index / all_panels * TOKEN_BLOCK, index % all_panels);
            let panels = panel..all_panels.min(panel + run.len());
            run.start += panels.len();
            part.run(simd, panels, token..part.x.rows().min(token + TOKEN_BLOCK));
        }
    });
}
