//! The rules by which ops join a matmul, a recurrence or a norm. `experts` and `heads` have more.
//!
//! The walk goes from the last op to the first. A stage takes in the ops before it by reading their inputs in
//! place of their results, and an op whose result no stage reads any more is left out.

use std::collections::HashSet;

use gruffle_core::split::Partition;
use gruffle_core::{Activation, Attention, CacheTypes, Op, Program, Value, WeightId};

use super::{Norm, Recur, Sink, Source, Stage};
use crate::recurrent::Layer;
use crate::tasks::SLICE;

/// Each stage, with the op that it ends in.
pub fn stages(share: &Partition, fusion: bool) -> Vec<(Value, Stage)> {
    let program = &share.program;
    let mut uses = vec![0; program.ops().len()];
    program.ops().flat_map(|(_, op)| op.inputs()).for_each(|input| uses[input.0] += 1);
    // What crosses between devices must exist as rows, as if a last op read it.
    let crossing = share.all_segments().flat_map(|leg| leg.receives.iter().chain(&leg.sends));
    let read_later: HashSet<Value> = crossing.copied().collect();
    read_later.iter().for_each(|value| uses[value.0] += 1);
    let mut walk = Walk { program, fusion, uses, read_later, packed: HashSet::new() };
    let mut stages = Vec::new();
    for (value, op) in program.ops().rev() {
        let taken_in =
            walk.uses[value.0] > 0 && !walk.read_later.contains(&value) && !walk.packed.contains(&value);
        if taken_in || (op == Op::Elsewhere && walk.uses[value.0] == 0) {
            continue;
        }
        let attend = |cache| Stage::Attend { cache, out: value, packed: walk.packed.contains(&value) };
        let own = match walk.store(op) {
            Some(store @ Stage::Store { cache, .. }) => {
                vec![walk.projection(value, op).unwrap_or(store), attend(cache)]
            }
            _ => walk.mixture(value, op).unwrap_or_else(|| {
                let stage = walk.projection(value, op).or_else(|| walk.gateable(value, op));
                vec![stage.unwrap_or(Stage::Alone { op, out: value })]
            }),
        };
        for stage in own.into_iter().rev() {
            walk.read_later.extend(stage.reads());
            if let Stage::Project { source: Source::Packed(x), .. } = stage {
                walk.packed.insert(x);
            }
            stages.push((value, stage));
        }
    }
    stages.reverse();
    stages
}

pub(super) struct Walk<'a> {
    pub program: &'a Program,
    fusion: bool,
    /// How many ops read each value.
    uses: Vec<usize>,
    read_later: HashSet<Value>,
    packed: HashSet<Value>,
}

impl Walk<'_> {
    fn projection(&self, out: Value, op: Op) -> Option<Stage> {
        let (source, sink) = match op {
            Op::Matmul { x, weight } => (self.source(x, out), Sink::Rows { weight, out }),
            Op::Add { a, b } => self.residual(a, b, out).or_else(|| self.residual(b, a, out))?,
            Op::Glu { activation, .. } if self.packed.contains(&out) => {
                let (x, [gate, up]) = self.gated_unit(out)?;
                (self.rows(x), Sink::Glu { gate, up, activation, out })
            }
            Op::Attention { q, k, v, cache, .. } => {
                let (Op::Rope { x: q, rope }, Op::Rope { x: k, rope: other }) =
                    (self.sole(q)?, self.sole(k)?)
                else {
                    return None;
                };
                let (x, weights) = self.siblings([q, k, v])?;
                let Attention { head_size, types, .. } = self.program.caches()[cache.0];
                let whole_heads = self.program.ropes()[rope.0].head_size == head_size && head_size <= SLICE;
                // This may reorder the elements of the keys, which another layer's queries would not know.
                let is_shared = self
                    .program
                    .ops()
                    .any(|(_, op)| matches!(op, Op::SharedAttention { cache: its, .. } if its == cache));
                // Codes need a whole head at once, and no thread of a matmul has one.
                (rope == other && whole_heads && !is_shared && types == CacheTypes::F16)
                    .then_some((self.rows(x), Sink::Attention { weights, rope, cache }))?
            }
            _ => return None,
        };
        Some(Stage::Project { source, sink })
    }

    /// The stages that can apply a gate to their result.
    fn gateable(&self, out: Value, op: Op) -> Option<Stage> {
        let (op, gate) = match op {
            Op::Glu { gate, up, activation: Activation::Silu } => (self.sole(up)?, Some(gate)),
            _ => (op, None),
        };
        if let Op::GroupNorm { x, gain, epsilon } = op {
            return Some(Stage::GroupNorm { x, norm: Norm { gain, epsilon }, gate, out });
        }
        let layer = Layer::of(self.program, op)?;
        Some(Stage::Recur(Recur { layer, unconvolved: self.unconvolved(layer.vectors), gate, out }))
    }

    /// The inputs of convolutions that are alike, and that nothing else needs.
    fn unconvolved(&self, mut values: [Value; 3]) -> Option<[Value; 3]> {
        let mut all_taps = None;
        for value in &mut values {
            let Op::Conv { x, weight, silu: true, .. } = self.sole(*value)? else { return None };
            let taps = self.program.weight(weight).columns();
            *value = (*all_taps.get_or_insert(taps) == taps).then_some(x)?;
        }
        Some(values)
    }

    /// `sum` is changed in place, so nothing may read it then or afterwards.
    fn residual(&self, sum: Value, product: Value, out: Value) -> Option<(Source, Sink)> {
        let (x, [weight]) = self.siblings([product])?;
        let source = self.source(x, out);
        let is_read = self.read_later.contains(&sum) || matches!(source, Source::Rows { x, .. } if x == sum);
        (!is_read).then_some((source, Sink::Add { weight, sum, out }))
    }

    fn gated_unit(&self, value: Value) -> Option<(Value, [WeightId; 2])> {
        let Op::Glu { gate, up, activation } = self.program.op(value) else { return None };
        self.siblings([gate, up]).filter(|&(_, weights)| self.can_gate(weights, activation))
    }

    /// A gate and its up share their slabs, and so their format. Packing needs a product that is at most theirs.
    pub(super) fn can_gate(&self, weights: [WeightId; 2], activation: Activation) -> bool {
        let [gate, up] = weights.map(|weight| self.program.weight(weight).kind);
        gate == up && !matches!(activation, Activation::Sigmoid | Activation::ClampedSilu)
    }

    /// The input and the weights of matmuls that share one, and that nothing else needs.
    fn siblings<const N: usize>(&self, products: [Value; N]) -> Option<(Value, [WeightId; N])> {
        let (mut input, mut weights) = (None, [WeightId(0); N]);
        for (product, slot) in products.into_iter().zip(&mut weights) {
            let Op::Matmul { x, weight } = self.sole(product)? else { return None };
            if *input.get_or_insert(x) != x {
                return None;
            }
            *slot = weight;
        }
        Some((input?, weights))
    }

    /// The op of a value that only one op reads.
    pub(super) fn sole(&self, value: Value) -> Option<Op> {
        (self.fusion && self.uses[value.0] == 1).then(|| self.program.op(value))
    }

    /// Packed values share their buffers, so no other may be made between `x` and its `reader`.
    fn source(&self, x: Value, reader: Value) -> Source {
        let could_pack = |value| {
            matches!(self.program.op(value), Op::Attention { .. } | Op::SharedAttention { .. })
                || self.gated_unit(value).is_some()
        };
        let undisturbed = || !(x.0 + 1..reader.0).map(Value).any(could_pack);
        if self.sole(x).is_some() && could_pack(x) && undisturbed() {
            Source::Packed(x)
        } else {
            self.rows(x)
        }
    }

    pub(super) fn rows(&self, x: Value) -> Source {
        match self.program.op(x) {
            Op::RmsNorm { x, gain, epsilon } | Op::GroupNorm { x, gain, epsilon }
                if self.fusion && self.program.weight(gain).rows() == 1 =>
            {
                Source::Rows { x, norm: Some(Norm { gain, epsilon }) }
            }
            _ => Source::Rows { x, norm: None },
        }
    }
}
