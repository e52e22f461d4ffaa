//! A model as a flat list of coarse ops.
//!
//! Every value is a matrix of f32 that one op writes: a row for each token of the step, or for each output.
//! Model code checks a file's shapes before it builds, so a mismatch here is a bug and panics.

mod builder;
mod op;
mod shapes;

pub use builder::ProgramBuilder;
pub use op::Op;
pub use shapes::*;

use std::collections::HashMap;

use crate::{CacheTypes, Result, Tensor};

/// An index into a program's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// An index into [`Program::weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId(pub usize);

/// An index into [`Program::ropes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RopeId(pub usize);

/// An index into [`Program::caches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheId(pub usize);

/// An index into [`Program::states`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StateId(pub usize);

/// What a value has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// Each token of the step.
    Tokens,
    /// Each token whose logits are needed.
    Outputs,
}

/// Ops in the order in which they run, with the weights that they read. The last op gives the logits.
#[derive(Clone, Debug, Default)]
pub struct Program {
    ops: Vec<Op>,
    shapes: Vec<(Rows, usize)>,
    weights: Vec<Tensor>,
    ropes: Vec<Rope>,
    caches: Vec<Attention>,
    states: Vec<usize>,
    /// The first op of each layer, and the first after them all.
    layer_bounds: Vec<usize>,
}

impl Program {
    /// Each op, with the value that it writes.
    pub fn ops(&self) -> impl DoubleEndedIterator<Item = (Value, Op)> + ExactSizeIterator {
        self.ops.iter().enumerate().map(|(index, &op)| (Value(index), op))
    }

    /// The op that writes a value.
    pub fn op(&self, value: Value) -> Op {
        self.ops[value.0]
    }

    /// The logits.
    pub fn result(&self) -> Value {
        Value(self.ops.len() - 1)
    }

    /// What a value has a row for.
    pub fn rows(&self, value: Value) -> Rows {
        self.shapes[value.0].0
    }

    /// Elements in each of a value's rows.
    pub fn width(&self, value: Value) -> usize {
        self.shapes[value.0].1
    }

    /// One of the weights.
    pub fn weight(&self, id: WeightId) -> &Tensor {
        &self.weights[id.0]
    }

    /// All weights.
    pub fn weights(&self) -> &[Tensor] {
        &self.weights
    }

    /// The distinct rotary embeddings.
    pub fn ropes(&self) -> &[Rope] {
        &self.ropes
    }

    /// The attention layers, each of which has its own cache.
    pub fn caches(&self) -> &[Attention] {
        &self.caches
    }

    /// The same program, with these types in every cache.
    pub fn with_cache_types(mut self, types: CacheTypes) -> Result<Self> {
        for shape in &mut self.caches {
            types.check(shape.head_size)?;
            shape.types = types;
        }
        Ok(self)
    }

    /// The widest window of any layer that has one.
    pub fn window(&self) -> Option<usize> {
        self.caches.iter().filter_map(|layer| layer.window).max()
    }

    /// For each recurrent op, the numbers that it keeps in a slot.
    pub fn states(&self) -> &[usize] {
        &self.states
    }

    /// How many layers the model has marked.
    pub fn layers(&self) -> usize {
        self.layer_bounds.len().saturating_sub(1)
    }

    /// The layer that computes a value, if any does.
    pub(crate) fn layer_of(&self, value: Value) -> Option<usize> {
        let begun = self.layer_bounds.partition_point(|&bound| bound <= value.0);
        begun.checked_sub(1).filter(|&layer| layer < self.layers())
    }

    pub(crate) fn precedes_layers(&self, value: Value) -> bool {
        self.layer_bounds.first().is_some_and(|&first| value.0 < first)
    }

    /// The same values, but with only some of the ops and their caches and states. Of the other values, those
    /// that no op reads are left without a width.
    pub(crate) fn keeping(&self, keeps: impl Fn(Value) -> bool) -> Self {
        let (mut kept, mut cache_ids) =
            (Self { caches: vec![], states: vec![], ..self.clone() }, HashMap::new());
        for (value, mut op) in self.ops() {
            if !keeps(value) {
                (op, kept.shapes[value.0].1) = (Op::Elsewhere, 0);
            }
            op.inputs().into_iter().for_each(|input| kept.shapes[input.0] = self.shapes[input.0]);
            let (cache, state) = op.memories();
            if let Some(cache) = cache {
                *cache = *cache_ids.entry(*cache).or_insert_with(|| {
                    kept.caches.push(self.caches[cache.0]);
                    CacheId(kept.caches.len() - 1)
                });
            }
            if let Some(state) = state {
                kept.states.push(self.states[state.0]);
                *state = StateId(kept.states.len() - 1);
            }
            kept.ops[value.0] = op;
        }
        kept
    }

    /// How many token ids every embedding table has a row for.
    pub fn vocabulary(&self) -> usize {
        let tables = self.ops.iter().filter_map(|op| match op {
            Op::Embed { table } => Some(self.weight(*table).rows()),
            _ => None,
        });
        tables.min().unwrap_or(0)
    }
}
