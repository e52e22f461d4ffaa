//! The rules by which RoPE and the store into the KV cache join the QKV matmul, or else make one kernel with each
//! head's norm.

use gruffle_core::{Attention, CacheId, CacheTypes, LatentHeads, Op, Pairing, Rope, Value};

use super::matmul::{normed_rows, siblings};
use super::node::{FusedHead, Node};
use super::operands::{Epilogue, Norm};
use super::walk::Walk;
use crate::target::constants::HEAD_SLICE;

/// The node that stores the heads of this op and the node that attends, if the op is attention.
pub fn fuse(walk: &Walk, out: Value, op: Op) -> Option<Vec<Node>> {
    let (q, keys_and_values, cache) = match op {
        Op::Attention { q, k, v, cache, .. } => (q, Some([k, v]), cache),
        Op::SharedAttention { q, cache } => (q, None, cache),
        Op::LatentAttention { q, k, cache } => {
            let [queries, keys] =
                [q, k].map(|heads| fused_latents(walk, heads, walk.program.caches()[cache.0]));
            return Some(vec![
                Node::StoreLatents { queries: Some(queries), keys, cache },
                Node::Attention { cache, out, fused: false },
            ]);
        }
        Op::StoreKv { k, v, cache } if walk.program.caches()[cache.0].latent_rope.is_some() => {
            let keys =
                fused_latents(walk, LatentHeads { latent: v, rope: k }, walk.program.caches()[cache.0]);
            return Some(vec![Node::StoreLatents { queries: None, keys, cache }]);
        }
        Op::StoreKv { k, v, cache } => {
            let keys_and_values = Some([k, v].map(|x| fused_head(walk, x, cache)));
            return Some(vec![Node::StoreHeads { queries: None, keys_and_values, cache }]);
        }
        _ => return None,
    };
    let head = |x| fused_head(walk, x, cache);
    let store =
        keys_and_values.and_then(|[k, v]| qkv_matmul(walk, [q, k, v], cache)).unwrap_or(Node::StoreHeads {
            queries: Some(head(q)),
            keys_and_values: keys_and_values.map(|both| both.map(head)),
            cache,
        });
    Some(vec![store, Node::Attention { cache, out, fused: walk.is_fused(out) }])
}

/// One matmul for queries, keys and values, whose epilogue applies any RoPE and stores them.
fn qkv_matmul(walk: &Walk, [q, k, v]: [Value; 3], cache: CacheId) -> Option<Node> {
    let [(q, rope), (k, of_keys)] = [q, k].map(|x| match walk.absorbable(x) {
        Some(Op::Rope { x, rope }) => (x, Some(rope)),
        _ => (x, None),
    });
    let (x, linears) = siblings(walk, [q, k, v])?;
    let Attention { head_size, types, .. } = walk.program.caches()[cache.0];
    let is_plain = |rope: &Rope| rope.head_size == head_size && rope.axes.is_empty();
    let has_plain_heads =
        head_size <= HEAD_SLICE && rope.is_none_or(|rope| is_plain(&walk.program.ropes()[rope.0]));
    // The epilogue may reorder the elements of the keys, which another layer's queries would not know.
    let is_shared = walk
        .program
        .ops()
        .any(|(_, op)| matches!(op, Op::SharedAttention { cache: its, .. } if its == cache));
    // A Q8_0 cache needs a whole head at once, and no thread of a matmul has one.
    let fits = rope == of_keys && has_plain_heads && !is_shared && types == CacheTypes::F16;
    fits.then(|| Node::Matmul {
        prologue: normed_rows(walk, x),
        epilogue: Epilogue::Attention { linears, rope, cache },
    })
}

/// Absorbs the norm of a lone latent, and a RoPE of adjacent pairs.
fn fused_latents(walk: &Walk, heads: LatentHeads, layer: Attention) -> LatentHeads<FusedHead> {
    let mut fused = heads.map(|x| FusedHead { x, norm: None, rope: None });
    if let Some(Op::RmsNorm { x, gain, epsilon }) = walk.absorbable(heads.latent)
        && walk.program.width(x) == layer.head_size
    {
        fused.latent = FusedHead { x, norm: Some(Norm { weight: gain, epsilon }), rope: None };
    }
    if let Some(Op::Rope { x, rope }) = walk.absorbable(heads.rope)
        && let shape = &walk.program.ropes()[rope.0]
        && (Some(shape.head_size), shape.pairing) == (layer.latent_rope, Pairing::Adjacent)
        && shape.axes.is_empty()
    {
        fused.rope = FusedHead { x, norm: None, rope: Some(rope) };
    }
    fused
}

fn fused_head(walk: &Walk, x: Value, cache: CacheId) -> FusedHead {
    let head_size = walk.program.caches()[cache.0].head_size;
    let mut head = FusedHead { x, norm: None, rope: None };
    if let Some(Op::Rope { x, rope }) = walk.absorbable(head.x)
        && walk.program.ropes()[rope.0].head_size == head_size
    {
        head = FusedHead { x, rope: Some(rope), ..head };
    }
    if let Some(Op::GroupNorm { x, gain, epsilon }) = walk.absorbable(head.x)
        && walk.program.weight(gain).columns() == head_size
    {
        head = FusedHead { x, norm: Some(Norm { weight: gain, epsilon }), ..head };
    }
    head
}
