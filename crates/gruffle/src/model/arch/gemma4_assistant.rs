//! Gemma 4's assistant: a few narrow layers on a token's embedding and the hidden state before that token. They have
//! queries alone, and read the model's KV cache.

use gruffle_core::{Activation, CacheId, Head, HeadKind, Pairing, PassResults, Program, Rope, Value};

use super::gemma3::PERIOD;
use super::head_file::HeadFile;
use crate::error::{Error, Result};
use crate::model::parts::{Net, floats};

pub fn attach<'a>(mut net: Net<'a>, logits: Value, file: &'a HeadFile) -> Result<Program> {
    // The model's layers with a cache come first, so a cache has its layer's index.
    let [mut local_cache, mut global_cache] = [None; 2];
    for layer in 0..net.program().caches().len() {
        net.set_layer(Some(layer));
        *if net.is_local(PERIOD)? { &mut local_cache } else { &mut global_cache } = Some(CacheId(layer));
    }
    net.set_layer(None);
    let model_width = net.width;
    let model = PassResults { logits, hidden: net.turn_to_head(file.keys(), file.weights())?.hidden };
    let stated = net.keys.size("embedding_length_out")?;
    if stated != model_width {
        return Err(net.keys.wrong(
            "embedding_length_out",
            stated,
            &format!("the width it drafts for, {model_width}"),
        ));
    }
    let local_rope = net.read_local_rope(net.keys.size("attention.key_length_swa")?)?;
    let global_rope = net.read_rope(Pairing::Halves)?;

    let input = net.input(model_width);
    let embedded = net.embed_tokens();
    let embedded = net.scale_by_sqrt(embedded, model_width);
    let mut x = net.project_pair([embedded, input], "nextn.pre_projection")?;
    for layer in 0..net.keys.size("block_count")? {
        net.set_layer(Some(layer));
        let (rope, cache) =
            if net.is_local(PERIOD)? { (&local_rope, local_cache) } else { (&global_rope, global_cache) };
        x = net.sandwich_residual(x, ["attn_norm", "post_attention_norm"], |net, x| {
            attention(net, x, rope, cache)
        })?;
        x = net.sandwich_residual(x, ["ffn_norm", "post_ffw_norm"], |net, x| {
            net.gated_ffn(x, "", net.ffn_size()?, Activation::Gelu)
        })?;
        if let Some(scale) = net.optional_tensor("layer_output_scale.weight", &[1])? {
            x = net.scale(x, floats(scale)[0]);
        }
    }
    net.set_layer(None);
    let x = net.select_outputs(x);
    let x = net.norm(x, "output_norm")?;
    // The centroids that some files have only spare work on the output matrix, which is computed whole here.
    let logits = net.linear(x, "token_embd", net.vocabulary())?;
    let own = PassResults { logits, hidden: net.linear(x, "nextn.post_projection", model_width)? };
    Ok(net.finish_with_head(Head { first_op: input.0, kind: HeadKind::ModelCache, model, own }))
}

fn attention(net: &mut Net, x: Value, rope: &Rope, cache: Option<CacheId>) -> Result<Value> {
    let heads = net.keys.layer_size("attention.head_count", net.layer())?;
    let fits = |cache: &CacheId| {
        let stored = net.program().caches()[cache.0];
        stored.head_size == rope.head_size && heads <= stored.heads && heads.is_multiple_of(stored.kv_heads)
    };
    let Some(cache) = cache.filter(fits) else {
        let (layer, size) = (net.layer(), rope.head_size);
        return Err(Error::Model(format!(
            "its layer {layer} has {heads} heads of {size}, which suit no KV cache of the model"
        )));
    };
    let q = net.linear(x, "attn_q", heads * rope.head_size)?;
    let q = net.head_norm(q, "attn_q_norm", rope.head_size)?;
    let q = net.rope(q, rope);
    let attended = net.attention_to(q, cache);
    net.project(attended, "attn_output")
}
