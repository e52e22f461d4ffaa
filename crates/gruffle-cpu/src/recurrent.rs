//! The ops that carry a state from token to token.
//!
//! Each lane is a channel, so nothing is summed across lanes, and a state of any size is whole lines. A task
//! takes a few lines of channels through all the tokens of a span, while their states stay in the cache.

use std::ops::Range;

use gruffle_core::formats::dequantize;
use gruffle_core::{Batch, Limits, Op, Program, Result, Scan, Tensor, Value, WeightId};

use crate::elementwise::exp;
use crate::memory::{Buffer, Disjoint, Matrix, lines};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, vectorised};

/// Lines of channels in a task.
const TASK_LINES: usize = 8;

/// A convolution or a scan, with its state in every slot.
pub struct Recurrence {
    /// A convolution's taps and bias, or a scan's `a`, `dt_bias` and `d`.
    weights: Vec<ByChannel>,
    states: States,
}

/// The numbers that a weight has for each channel, as so many lines for each line of channels.
struct ByChannel {
    lines: Vec<Line>,
    depth: usize,
}

impl ByChannel {
    /// Each run of `head_size` channels shares its numbers. The padding gets zeros.
    fn new(tensor: &Tensor, width: usize, head_size: usize) -> Self {
        let mut numbers = vec![0.0; tensor.rows() * tensor.columns()];
        dequantize(tensor.kind, &tensor.data, &mut numbers);
        let depth = numbers.len() / (width / head_size);
        let mut packed = vec![[0.0; LANES]; lines(width) * depth];
        for channel in 0..width {
            for (index, &number) in numbers[channel / head_size * depth..][..depth].iter().enumerate() {
                packed[channel / LANES * depth + index][channel % LANES] = number;
            }
        }
        Self { lines: packed, depth }
    }

    #[inline(always)]
    fn of(&self, line: usize) -> &[Line] {
        &self.lines[line * self.depth..][..self.depth]
    }
}

/// For each slot and each line of channels, `depth` lines.
struct States {
    buffer: Buffer<Line>,
    lines: usize,
    depth: usize,
}

impl States {
    /// Has `advance` give each line of the result from its row, its place in the row and its state.
    fn sweep(
        &mut self,
        pool: &mut Pool,
        batch: &Batch,
        result: &mut [Line],
        advance: impl Fn(usize, usize, &mut [Line]) -> Line + Sync,
    ) {
        let (lines, depth, spans) = (self.lines, self.depth, Vec::from_iter(batch.span_rows()));
        let (states, result) = (Disjoint::new(&mut self.buffer), Disjoint::new(result));
        let parts = lines.div_ceil(TASK_LINES);
        pool.run(spans.len() * parts, |task| {
            let ((span, rows), first) = (&spans[task / parts], task % parts * TASK_LINES);
            let part = first..lines.min(first + TASK_LINES);
            let within = |slot: u32| {
                let start = slot as usize * lines;
                (start + part.start) * depth..(start + part.end) * depth
            };
            // SAFETY: in a checked batch no other span uses this slot, and a span's tasks have different lines.
            let state = unsafe { states.slice(within(span.slots.to)) };
            if span.position == 0 {
                state.fill([0.0; LANES]);
            } else if span.slots.from != span.slots.to {
                // SAFETY: in a checked batch no span writes a slot that another reads.
                state.copy_from_slice(unsafe { states.shared(within(span.slots.from)) });
            }
            for row in rows.clone() {
                // SAFETY: each task has its own lines of its span's rows.
                let results = unsafe { result.slice(row * lines + part.start..row * lines + part.end) };
                for (index, result) in results.iter_mut().enumerate() {
                    *result = advance(row, first + index, &mut state[index * depth..][..depth]);
                }
            }
        });
    }
}

impl Recurrence {
    /// One for each of the program's states.
    pub fn all(program: &Program, limits: Limits) -> Result<Vec<Self>> {
        let new = |value: Value, weights: &[WeightId], head_size, size: usize| {
            let width = program.width(value);
            let (lines, depth) = (lines(width), size / width);
            let buffer = Buffer::new(&[limits.slots, lines, depth], "recurrent states")?;
            let weights = weights.iter().map(|&id| ByChannel::new(program.weight(id), width, head_size));
            Ok(Self { weights: weights.collect(), states: States { buffer, lines, depth } })
        };
        let all = program.ops().filter_map(|(value, op)| match op {
            Op::Conv { weight, bias, state, .. } => {
                Some(new(value, &[weight, bias], 1, program.states()[state.0]))
            }
            Op::Scan { weights: w, shape, state, .. } => {
                Some(new(value, &[w.a, w.dt_bias, w.d], shape.head_size, program.states()[state.0]))
            }
            _ => None,
        });
        all.collect()
    }

    pub fn memory(&self) -> usize {
        let weights = self.weights.iter().map(|weight| size_of_val(weight.lines.as_slice()));
        self.states.buffer.bytes() + weights.sum::<usize>()
    }

    pub fn conv<S: Simd>(&mut self, simd: S, pool: &mut Pool, batch: &Batch, x: Matrix, result: &mut [Line]) {
        let [taps, bias] = &self.weights[..] else { unreachable!("a convolution has two weights") };
        self.states.sweep(pool, batch, result, |row, line, window| {
            vectorised!(simd, {
                let (taps, mut newer) = (taps.of(line), x.line(row, line));
                let mut sum = simd.mul_add(
                    simd.load(&taps[window.len()]),
                    simd.load(&newer),
                    simd.load(&bias.of(line)[0]),
                );
                for (past, tap) in window.iter_mut().zip(taps).rev() {
                    sum = simd.mul_add(simd.load(tap), simd.load(past), sum);
                    std::mem::swap(past, &mut newer);
                }
                let mut result = simd.store(sum);
                for y in &mut result {
                    *y /= 1.0 + exp(-*y);
                }
                result
            })
        });
    }

    pub fn scan<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        batch: &Batch,
        ([x, dt, b, c], shape): ([Matrix; 4], Scan),
        result: &mut [Line],
    ) {
        let [a, dt_bias, d] = &self.weights[..] else { unreachable!("a scan has three weights") };
        let group_width = x.width / shape.groups;
        self.states.sweep(pool, batch, result, |row, line, state| {
            vectorised!(simd, {
                let (start, end) = (line * LANES, x.width.min((line + 1) * LANES));
                let (x, mut result) = (x.line(row, line), [0.0; LANES]);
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
    let (mut steps, mut channel, mut head) = ([0.0; LANES], channels.start, channels.start / head_size);
    while channel < channels.end {
        let (lane, end) = (channel % LANES, channels.end.min((head + 1) * head_size));
        let raw = dt[head] + bias[lane];
        steps[lane..][..end - channel].fill(raw.max(0.0) + exp(-raw.abs()).ln_1p());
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
    let (mut decay, mut sums) = (simd.splat(1.0), simd.splat(0.0));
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
