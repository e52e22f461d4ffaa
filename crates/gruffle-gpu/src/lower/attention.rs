//! Lowers attention, and the store of its queries, keys and values.

use gruffle_core::{Attention, CacheId, LatentHeads, Op, Pairing, Value};

use super::context::Lowering;
use crate::heuristics::attention::AttentionShape;
use crate::kernel::attention::{HeadSource, LatentSource};
use crate::launch::attention::{AttentionLayer, AttentionWork};
use crate::plan::FusedHead;

/// Which of the step's descriptions of attention a layer goes by.
fn shape_index(lowering: &Lowering, layer: &Attention) -> usize {
    let shapes = &lowering.layout.format.attention;
    shapes.iter().position(|known| *known == AttentionShape::of(layer)).expect("the layout has every shape")
}

/// A cache's layer. `shared_queries` are those of a later layer that reads the cache, which may have fewer heads.
pub fn layer(lowering: &Lowering, cache: CacheId, shared_queries: Option<Value>) -> AttentionLayer {
    let program = &lowering.plan.program;
    let stored = program.caches()[cache.0];
    let shape = shared_queries.map_or(stored, |q| stored.with_queries(program.width(q)));
    AttentionLayer {
        shape,
        cache: lowering.layout.kv_caches[cache.0],
        step: lowering.layout.step.description,
        locations: lowering.in_step(lowering.shape.locations(shape_index(lowering, &shape))),
    }
}

fn head_source(lowering: &Lowering, FusedHead { x, norm, rope }: FusedHead) -> HeadSource {
    let weights = &lowering.layout.weights;
    HeadSource {
        x: lowering.address(x),
        norm_weights: weights.small(norm.map(|norm| norm.weight)),
        rope: rope.map(|rope| weights.ropes[rope.0]).unwrap_or_default(),
        epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        neox: rope
            .is_some_and(|rope| lowering.plan.program.ropes()[rope.0].pairing == Pairing::Halves)
            .into(),
    }
}

pub fn store_latents(
    lowering: &mut Lowering,
    queries: Option<LatentHeads<FusedHead>>,
    keys: LatentHeads<FusedHead>,
    cache: CacheId,
) {
    let source = |heads: LatentHeads<FusedHead>| {
        let LatentHeads { latent, rope } = heads.map(|part| head_source(lowering, part));
        LatentSource { latent, rope }
    };
    lowering.push(lowering.layout.attention.store_latents(
        &layer(lowering, cache, None),
        queries.map(source),
        source(keys),
        lowering.shape.rows.tokens,
    ));
}

pub fn store(
    lowering: &mut Lowering,
    queries: Option<FusedHead>,
    keys_and_values: Option<[FusedHead; 2]>,
    cache: CacheId,
) {
    let source = |head| head_source(lowering, head);
    let heads = queries.into_iter().chain(keys_and_values.into_iter().flatten());
    let has_axes =
        heads.filter_map(|head| head.rope).any(|id| !lowering.plan.program.ropes()[id.0].axes.is_empty());
    let layer = layer(lowering, cache, queries.filter(|_| keys_and_values.is_none()).map(|head| head.x));
    let keys_and_values = keys_and_values.map(|both| both.map(source));
    lowering.push(lowering.layout.attention.store(
        &layer,
        queries.map(source),
        keys_and_values,
        has_axes.then(|| lowering.in_step(lowering.shape.extras())),
        lowering.shape.rows.tokens,
    ));
}

pub fn attend(lowering: &mut Lowering, node: usize, cache: CacheId, out: Value, fused: bool) {
    let op = lowering.plan.program.op(out);
    let layer = layer(lowering, cache, if let Op::SharedAttention { q, .. } = op { Some(q) } else { None });
    let index = shape_index(lowering, &layer.shape);
    let counts = lowering.shape.attention[index];
    let work = AttentionWork {
        prefill_list: lowering.in_step(lowering.shape.prefill_tasks(index)),
        prefill_tasks: counts.prefill,
        decode_list: counts.has_decode.then(|| lowering.in_step(lowering.shape.decode_tasks(index))),
        decode_spans: lowering.shape.spans.decode,
    };
    let sinks = if let Op::Attention { sinks, .. } = op { sinks } else { None };
    let sinks = lowering.layout.weights.small(sinks);
    let rows_out = match fused {
        true => lowering.is_gemv(node, out).then(|| lowering.layout.attention.fused_out.f32_rows()),
        false => Some(lowering.address(out)),
    };
    lowering.extend(lowering.layout.attention.attend(
        &layer,
        work,
        sinks,
        rows_out,
        lowering.shape.rows.tokens,
    ));
}
