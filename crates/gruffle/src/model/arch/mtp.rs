//! The head of Qwen, GLM and DeepSeek for multi-token prediction (MTP): one more of the model's attention layers, on a token's
//! embedding and the hidden state before that token.
//!
//! The layer needs keys and values for every position, made from the model's true hidden states. The model's own pass
//! stores those, so they lie in the same pages as its own, and the prefix cache serves both.

use gruffle_core::{Attention, Head, HeadKind, Pairing, PassResults, Program, Value};

use super::head_file::HeadFile;
use crate::error::Result;
use crate::model::parts::{LmHead, Net};

/// Takes the normed queries, keys and values through RoPE and attention.
pub type Attend<'a> = &'a dyn Fn(&mut Net, [Value; 3], Attention) -> Value;

/// An architecture's layer.
pub struct Layer {
    pub mixer: Mixer,
    pub ffn_norm: &'static str,
    pub feed_forward: fn(&mut Net, Value) -> Result<Value>,
}

/// A layer's kind of attention.
#[derive(Clone, Copy)]
pub enum Mixer {
    Heads {
        /// The rows of the query projection for each element of a query, which are two if it has a gate.
        query_rows: usize,
        attention: fn(&mut Net, Value, Attend) -> Result<Value>,
    },
    Latent,
}

pub fn attach<'a>(mut net: Net<'a>, logits: Value, file: &'a HeadFile, layer: Layer) -> Result<Program> {
    let (width, epsilon) = (net.width, net.epsilon);
    let model = net.turn_to_head(file.keys(), file.weights())?;
    if net.width != width {
        return Err(net.keys.wrong(
            "embedding_length",
            net.width,
            &format!("the same in both files, {width}"),
        ));
    }
    net.set_layer(Some(net.layers));
    let hidden = net.rms_norm(model.stream, model.gain, epsilon);
    let before = net.delay(hidden);
    let x = layer_input(&mut net, before)?;
    let x = net.norm(x, "attn_norm")?;
    let attend = store_keys(&mut net, x, layer.mixer)?;

    net.reread(file.weights());
    let input = net.input(width);
    let x = layer_input(&mut net, input)?;
    let x = net.residual(x, "attn_norm", attend)?;
    let x = net.select_outputs(x);
    let x = net.residual(x, layer.ffn_norm, layer.feed_forward)?;
    let own = results(&mut net, x, model)?;
    let model = PassResults { logits, hidden: model.hidden };
    Ok(net.finish_with_head(Head { first_op: input.0, kind: HeadKind::OwnCache, model, own }))
}

type Block = Box<dyn Fn(&mut Net, Value) -> Result<Value>>;

/// Stores the keys and values of `x` in a new cache, and returns the attention block that uses that cache.
fn store_keys(net: &mut Net, x: Value, mixer: Mixer) -> Result<Block> {
    let layer = net.layer();
    // The tensors of RoPE belong to no layer.
    net.set_layer(None);
    let Mixer::Heads { query_rows, attention } = mixer else {
        let latent = net.read_latent()?;
        net.set_layer(Some(layer));
        let (cache, keys) = (net.cache(latent.shape), net.latent_keys(x, &latent)?);
        net.store_kv(keys.rope, keys.latent, cache);
        return Ok(Box::new(move |net, x| net.latent_block(x, &latent, cache)));
    };
    let rope = net.read_rope(Pairing::Halves)?;
    net.set_layer(Some(layer));
    let shape = net.heads()?;
    let cache = net.cache(shape);
    let [queries, keys, values] = shape.widths();
    let [k, v] = if net.has("attn_qkv") {
        let [_, k, v] = net.fused_linear(x, "attn_qkv", [query_rows * queries, keys, values])?;
        [k, v]
    } else {
        [net.linear(x, "attn_k", keys)?, net.linear(x, "attn_v", values)?]
    };
    let k = if net.has("attn_k_norm") { net.head_norm(k, "attn_k_norm", shape.head_size)? } else { k };
    let k = net.rope(k, &rope);
    net.store_kv(k, v, cache);
    Ok(Box::new(move |net, x| {
        attention(net, x, &|net, [q, k, v], _| {
            let [q, k] = [q, k].map(|x| net.rope(x, &rope));
            net.store_kv(k, v, cache);
            net.attention_to(q, cache)
        })
    }))
}

fn layer_input(net: &mut Net, hidden: Value) -> Result<Value> {
    let embedded = match net.optional_tensor("nextn.embed_tokens.weight", &[net.width, net.vocabulary()])? {
        Some(table) => net.embed(table),
        None => net.embed_tokens(),
    };
    let pair = [net.norm(embedded, "nextn.enorm")?, net.norm(hidden, "nextn.hnorm")?];
    net.project_pair(pair, "nextn.eh_proj")
}

/// The final norm and the output matrix, which are the model's unless the head has its own.
fn results(net: &mut Net, x: Value, model: LmHead) -> Result<PassResults> {
    let (gain, epsilon) = (net.optional_tensor("nextn.shared_head_norm.weight", &[net.width])?, net.epsilon);
    let hidden = net.rms_norm(x, gain.unwrap_or(model.gain), epsilon);
    let logits = match net.has("nextn.shared_head_head") {
        true => net.linear(hidden, "nextn.shared_head_head", net.vocabulary())?,
        false => net.scaled_matmul(hidden, model.matrix, model.factor),
    };
    Ok(PassResults { logits, hidden })
}
