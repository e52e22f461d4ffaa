//! A program as the stages that the GPU runs, and the buffers that their values live in.

mod buffers;
mod fuse;
mod print;
#[cfg(test)]
mod tests;

use gruffle_core::{Activation, CacheId, Op, Program, RopeId, Value, WeightId};

pub use buffers::Buffers;

/// An RMS norm that a projection applies to its input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub gain: WeightId,
    pub epsilon: f32,
}

/// What a projection multiplies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// Rows of f32.
    Rows { x: Value, norm: Option<Norm> },
    /// The result of attention or of a gated unit, which that stage wrote as an operand.
    Packed(Value),
}

/// A projection's weights, and what becomes of its sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sink {
    Rows {
        weight: WeightId,
        out: Value,
    },
    /// Adds to `sum`, whose buffer then holds `out`.
    Add {
        weight: WeightId,
        sum: Value,
        out: Value,
    },
    /// Writes `out` packed.
    Glu {
        gate: WeightId,
        up: WeightId,
        activation: Activation,
        out: Value,
    },
    /// Turns and stores queries, keys and values.
    Attention {
        weights: [WeightId; 3],
        rope: RopeId,
        cache: CacheId,
    },
}

/// One or two kernels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// An op that treats each row alone. For attention, storing its inputs.
    Alone {
        op: Op,
        out: Value,
    },
    Project {
        source: Source,
        sink: Sink,
    },
    /// Attention over stored heads.
    Attend {
        cache: CacheId,
        out: Value,
        packed: bool,
    },
}

impl Stage {
    /// The values that it reads as rows of f32.
    fn reads(&self) -> Vec<Value> {
        match *self {
            Self::Alone { op, .. } => op.inputs(),
            Self::Project { source, sink } => {
                let x = if let Source::Rows { x, .. } = source { Some(x) } else { None };
                let sum = if let Sink::Add { sum, .. } = sink { Some(sum) } else { None };
                x.into_iter().chain(sum).collect()
            }
            Self::Attend { .. } => vec![],
        }
    }

    /// The value that it writes as rows of f32.
    fn writes(&self) -> Option<Value> {
        match *self {
            Self::Alone { op: Op::Attention { .. }, .. } => None,
            Self::Alone { out, .. }
            | Self::Project { sink: Sink::Rows { out, .. } | Sink::Add { out, .. }, .. }
            | Self::Attend { out, packed: false, .. } => Some(out),
            _ => None,
        }
    }
}

/// All that is decided from the program alone.
pub struct Plan {
    pub program: Program,
    pub stages: Vec<Stage>,
    pub buffers: Buffers,
}

impl Plan {
    /// Without `fusion`, each op is a stage of its own.
    pub fn new(program: &Program, fusion: bool) -> Self {
        let stages = fuse::stages(program, fusion);
        Self { buffers: Buffers::assign(program, &stages), stages, program: program.clone() }
    }
}
