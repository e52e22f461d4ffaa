//! The ops that carry a state from token to token.
//!
//! Each lane is a channel, so nothing is summed across lanes, and a state of any size is whole lines. A task
//! takes a few lines of channels through all the tokens of a span, while their states stay in the cache.

mod delta;
mod scan;
mod states;

use gruffle_core::formats::floats;
use gruffle_core::{Batch, Limits, Op, Program, Result, Tensor, Value};

use crate::elementwise::exp;
use crate::memory::{Backing, Matrix, lines};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, vectorised};
use states::States;

/// One op, with its state in every slot.
pub struct Recurrence {
    /// The op's small weights, in the order of [`Op::weights`].
    weights: Vec<ByChannel>,
    states: States,
}

/// The numbers that a weight has for each channel, as so many lines for each line of channels.
struct ByChannel {
    lines: Vec<Line>,
    depth: usize,
}

impl ByChannel {
    /// Lays a weight out by channel. Each run of `head_size` channels shares its numbers, and the padding gets
    /// zeros.
    fn new(tensor: &Tensor, width: usize, head_size: usize) -> Self {
        let numbers = floats(tensor);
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

impl Recurrence {
    /// Allocates a recurrence for each of the program's states, in their order.
    pub fn all(program: &Program, limits: Limits, backing: Backing) -> Result<Vec<Self>> {
        let new = |(value, op): (Value, Op)| {
            let head_size = match op {
                Op::Scan { shape, .. } => shape.head_size,
                Op::Delta { shape, .. } => shape.value_size,
                _ => 1,
            };
            let width = program.width(value);
            let depth = program.states()[op.state()?.0] / width;
            let by_channel = |id| ByChannel::new(program.weight(id), width, head_size);
            let weights = op.weights().small.into_iter().map(by_channel).collect();
            let input_lines = op.inputs().into_iter().map(|input| lines(program.width(input))).sum();
            let states = States::new(limits, backing, lines(width), depth, input_lines);
            Some(states.map(|states| Self { weights, states }))
        };
        program.ops().filter_map(new).collect()
    }

    pub fn memory(&self) -> usize {
        let weights = self.weights.iter().map(|weight| size_of_val(weight.lines.as_slice()));
        self.states.bytes() + weights.sum::<usize>()
    }

    pub fn conv<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        batch: &Batch,
        (x, silu): (Matrix, bool),
        result: &mut [Line],
    ) {
        let [taps, bias] = &self.weights[..] else { unreachable!("a convolution has two weights") };
        self.states.sweep(pool, batch, [x], result, |&[x], row, line, window| {
            vectorised!(simd, {
                let taps = taps.of(line);
                let mut newer = x.line(row, line);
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
                if silu {
                    for y in &mut result {
                        *y /= 1.0 + exp(-*y);
                    }
                }
                result
            })
        });
    }
}
