//! Lowers attention, and the store of its queries, keys and values.

use gruffle_core::{CacheId, Op, Pairing, Value};

use super::context::Lowering;
use crate::heuristics::attention::AttentionShape;
use crate::kernel::attention::HeadSource;
use crate::launch::attention::{AttentionLayer, AttentionWork};
use crate::plan::FusedHead;

/// Which of the step's descriptions of attention a layer goes by.
fn shape_index(step: &Lowering, cache: CacheId) -> usize {
    let shape = AttentionShape::of(&step.plan.program.caches()[cache.0]);
    step.layout.attention_shapes.iter().position(|known| *known == shape).expect("the layout has every shape")
}

pub fn layer(step: &Lowering, cache: CacheId) -> AttentionLayer {
    AttentionLayer {
        shape: step.plan.program.caches()[cache.0],
        cache: step.layout.kv_caches[cache.0],
        step: step.layout.step.description,
        locations: step.in_step(step.shape.locations(shape_index(step, cache))),
    }
}

pub fn store(
    step: &mut Lowering,
    queries: FusedHead,
    keys_and_values: Option<[FusedHead; 2]>,
    cache: CacheId,
) {
    let weights = &step.layout.weights;
    let source = |FusedHead { x, bias, norm, rope }| HeadSource {
        x: step.address(x),
        biases: weights.small(bias),
        norm_weights: weights.small(norm.map(|norm| norm.weight)),
        rope: rope.map(|rope| weights.ropes[rope.0]).unwrap_or_default(),
        epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        neox: rope.is_some_and(|rope| step.plan.program.ropes()[rope.0].pairing == Pairing::Halves).into(),
    };
    let keys_and_values = keys_and_values.map(|both| both.map(source));
    step.push(step.layout.attention.store(
        &layer(step, cache),
        source(queries),
        keys_and_values,
        step.shape.rows.tokens,
    ));
}

pub fn attend(step: &mut Lowering, cache: CacheId, out: Value, fused: bool) {
    let index = shape_index(step, cache);
    let counts = step.shape.attention[index];
    let work = AttentionWork {
        prefill_list: step.in_step(step.shape.prefill_tasks(index)),
        prefill_tasks: counts.prefill,
        decode_list: counts.has_decode.then(|| step.in_step(step.shape.decode_tasks(index))),
    };
    let sinks = if let Op::Attention { sinks, .. } = step.plan.program.op(out) { sinks } else { None };
    let sinks = step.layout.weights.small(sinks);
    let rows_out = (!fused).then(|| step.address(out));
    step.extend(step.layout.attention.attend(
        &layer(step, cache),
        work,
        sinks,
        rows_out,
        step.shape.rows.tokens,
    ));
}
