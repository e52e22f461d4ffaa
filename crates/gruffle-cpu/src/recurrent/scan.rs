//! The selective scan.

use std::ops::Range;

use gruffle_core::{Batch, Scan};

use super::Recurrence;
use crate::elementwise::{exp, softplus};
use crate::memory::Matrix;
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, vectorised};

impl Recurrence {
    pub fn scan<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        batch: &Batch,
        (inputs, shape): ([Matrix; 4], Scan),
        result: &mut [Line],
    ) {
        let [a, dt_bias, d] = &self.weights[..] else { unreachable!("a scan has three weights") };
        let group_width = inputs[0].width / shape.groups;
        self.states.sweep(pool, batch, inputs, result, |&[x, dt, b, c], row, line, state| {
            vectorised!(simd, {
                let (start, end) = (line * LANES, x.width.min((line + 1) * LANES));
                let x = x.line(row, line);
                let mut result = [0.0; LANES];
                // A line that straddles groups takes a pass for each, in which the other lanes stand still.
                for group in start / group_width..end.div_ceil(group_width) {
                    let channels = start.max(group * group_width)..end.min((group + 1) * group_width);
                    let step =
                        time_steps(dt.row(row), &dt_bias.of(line)[0], channels.clone(), shape.head_size);
                    let at = group * shape.state_size;
                    let sums =
                        advance(simd, state, a.of(line), [step, x], [&b.row(row)[at..], &c.row(row)[at..]]);
                    let y = simd.store(simd.mul_add(simd.load(&d.of(line)[0]), simd.load(&x), sums));
                    let lanes = channels.start - start..channels.end - start;
                    result[lanes.clone()].copy_from_slice(&y[lanes]);
                }
                result
            })
        });
    }
}

/// The time steps of some channels of one line, and zero in its other lanes.
#[inline(always)]
fn time_steps(dt: &[f32], bias: &Line, channels: Range<usize>, head_size: usize) -> Line {
    let mut steps = [0.0; LANES];
    let mut channel = channels.start;
    let mut head = channels.start / head_size;
    while channel < channels.end {
        let lane = channel % LANES;
        let end = channels.end.min((head + 1) * head_size);
        steps[lane..][..end - channel].fill(softplus(dt[head] + bias[lane]));
        (channel, head) = (end, head + 1);
    }
    steps
}

/// Takes a line's state one token further, and returns its product with `c`.
#[inline(always)]
fn advance<S: Simd>(
    simd: S,
    state: &mut [Line],
    rates: &[Line],
    [step, x]: [Line; 2],
    [b, c]: [&[f32]; 2],
) -> S::Floats {
    let input = simd.mul(simd.load(&step), simd.load(&x));
    let mut decay = simd.splat(1.0);
    let mut sums = simd.splat(0.0);
    for (index, ((h, &b), &c)) in state.iter_mut().zip(b).zip(c).enumerate() {
        // A head with a single rate keeps its first decay throughout.
        if let Some(rates) = rates.get(index) {
            let mut factors = step;
            for (factor, rate) in factors.iter_mut().zip(rates) {
                *factor = exp(*factor * rate);
            }
            decay = simd.load(&factors);
        }
        let next = simd.mul_add(simd.load(h), decay, simd.mul(input, simd.splat(b)));
        sums = simd.mul_add(next, simd.splat(c), sums);
        *h = simd.store(next);
    }
    sums
}
