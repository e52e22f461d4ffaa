//! A program as the stages that the GPU runs, and the buffers that their values live in.

mod buffers;
mod experts;
mod fuse;
mod heads;
mod legs;
mod merge;
mod print;
#[cfg(test)]
mod tests;

use gruffle_core::split::{OffloadMode, Partition};
use gruffle_core::{Activation, CacheId, Op, Program, RopeId, Value, WeightId};

pub use buffers::Buffers;
pub use experts::{Mixing, Work};
pub use heads::HeadSource;
pub use legs::Stretch;
pub use merge::Parts;

use crate::recurrent::Layer;

/// An RMS norm of each row, or of each group of its columns if the gain has several rows.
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
    /// The same for several matmuls.
    Parts(Parts),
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

/// A scan or a delta rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recur {
    pub layer: Layer,
    /// The inputs of the convolutions that make the layer's vectors, if it takes those in.
    pub unconvolved: Option<[Value; 3]>,
    /// The result is multiplied by its SiLU.
    pub gate: Option<Value>,
    pub out: Value,
}

/// A kernel or a few.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// An op that treats each row alone.
    Alone {
        op: Op,
        out: Value,
    },
    Project {
        source: Source,
        sink: Sink,
    },
    Recur(Recur),
    /// A norm of groups, times the SiLU of the gate.
    GroupNorm {
        x: Value,
        norm: Norm,
        gate: Option<Value>,
        out: Value,
    },
    Mix(Mixing),
    /// Stores attention's queries, and its keys and values unless an earlier layer has.
    Store {
        queries: HeadSource,
        cached: Option<[HeadSource; 2]>,
        cache: CacheId,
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
            Self::Recur(Recur { layer, unconvolved, gate, .. }) => unconvolved
                .unwrap_or(layer.vectors)
                .into_iter()
                .chain([layer.dt])
                .chain(layer.beta)
                .chain(gate)
                .collect(),
            Self::GroupNorm { x, gate, .. } => [x].into_iter().chain(gate).collect(),
            Self::Mix(mixing) => mixing.reads(),
            Self::Store { queries, cached, .. } => {
                [queries].into_iter().chain(cached.into_iter().flatten()).map(|source| source.x).collect()
            }
            Self::Attend { .. } => vec![],
        }
    }

    /// The values that it writes as rows of f32.
    pub fn writes(&self) -> Vec<Value> {
        match *self {
            Self::Mix(mixing) => mixing.writes().into_iter().collect(),
            Self::Project { sink: Sink::Parts(parts), .. } => parts.values(),
            // A prompt's convolutions are kernels of their own.
            Self::Recur(Recur { layer, unconvolved: Some(_), out, .. }) => {
                layer.vectors.into_iter().chain([out]).collect()
            }
            Self::Alone { out, .. }
            | Self::Project { sink: Sink::Rows { out, .. } | Sink::Add { out, .. }, .. }
            | Self::Recur(Recur { out, .. })
            | Self::GroupNorm { out, .. }
            | Self::Attend { out, packed: false, .. } => vec![out],
            _ => vec![],
        }
    }
}

/// All that is decided from the program alone.
pub struct Plan {
    pub program: Program,
    pub stages: Vec<Stage>,
    pub buffers: Buffers,
    legs: [Vec<Stretch>; 2],
}

impl Plan {
    /// Without `fusion`, each op is a stage of its own.
    pub fn new(share: &Partition, fusion: bool) -> Self {
        let (stages, legs) = legs::cut(share, fuse::stages(share, fusion), fusion);
        Self {
            buffers: Buffers::assign(&share.program, &stages),
            stages,
            legs,
            program: share.program.clone(),
        }
    }

    pub fn legs(&self, course: OffloadMode) -> &[Stretch] {
        &self.legs[course as usize]
    }

    pub fn all_legs(&self) -> impl Iterator<Item = &Stretch> {
        self.legs.iter().flatten()
    }

    /// Whether the host does a stage's work in short steps, so that any matrix of its own lives there.
    pub fn is_streamed(&self, stage: usize) -> bool {
        !self.legs(OffloadMode::OnHost).iter().any(|leg| leg.stages.contains(&stage))
    }

    pub fn has_logits(&self) -> bool {
        self.program.op(self.program.result()) != Op::Elsewhere
    }
}
