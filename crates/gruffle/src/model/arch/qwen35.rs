//! Qwen3-Next and Qwen 3.5: Gated DeltaNet layers, and gated attention in every fourth.

use gruffle_core::{
    Activation, Attention, Delta, DeltaInputs, DeltaWeights, Pairing, RouteWeights, Scan, Scoring, Tensor,
    Value,
};

use super::mtp::{Attend, Layer, Mixer};
use crate::error::Result;
use crate::model::parts::{Net, constant, split, split_interleaved};

pub const MTP_LAYER: Layer = Layer {
    mixer: Mixer::Heads { query_rows: 2, attention: gated_attention },
    ffn_norm: "post_attention_norm",
    feed_forward,
};

pub fn build(net: &mut Net) -> Result<Value> {
    net.keys.refuse("attention.sliding_window", "a sliding window")?;
    let rope = net.read_rope(Pairing::Halves)?;
    let interval = net.keys.optional_size("full_attention_interval")?.unwrap_or(4);
    let attend = |net: &mut Net, qkv, shape: Attention| net.attend(qkv, &rope, shape);
    let x = net.embed_tokens();
    let x = net.insert_images(x);
    let x = net.stack(x, |net, x| {
        let x = net.residual(x, "attn_norm", |net, x| match (net.layer() + 1) % interval {
            0 => gated_attention(net, x, &attend),
            _ => delta_net(net, x),
        })?;
        let x = net.select_outputs_if_last(x);
        net.residual(x, "post_attention_norm", feed_forward)
    })?;
    net.logits(x, "output_norm")
}

fn gated_attention(net: &mut Net, x: Value, attend: Attend) -> Result<Value> {
    let shape = net.heads()?;
    let [queries, keys, values] = shape.widths();
    // Each head's rows for its query are followed by those for its gate.
    let cut = |both: &Tensor| split_interleaved(both, [shape.head_size; 2]);
    let [q, gate, k, v] = if net.has("attn_qkv") {
        net.split_linear(x, "attn_qkv", 2 * queries + keys + values, |whole| {
            let [both, k, v] = split(whole, [2 * queries, keys, values])?;
            let [q, gate] = cut(&both);
            Ok([q, gate, k, v])
        })?
    } else {
        let [q, gate] = net.split_linear(x, "attn_q", 2 * queries, |both| Ok(cut(both)))?;
        [q, gate, net.linear(x, "attn_k", keys)?, net.linear(x, "attn_v", values)?]
    };
    let qkv = net.norm_qk([q, k, v], shape)?;
    let attended = attend(net, qkv, shape);
    let gated = net.glu(gate, attended, Activation::Sigmoid);
    net.project(gated, "attn_output")
}

fn delta_net(net: &mut Net, x: Value) -> Result<Value> {
    let Scan { heads, head_size: value_size, state_size: key_size, groups: key_heads } = net.state_shape()?;
    // Qwen3-Next's files keep the checkpoint's order, in which each key head is followed by all its value heads.
    let has_fused_scalars = net.has("ssm_ba");
    let grouped =
        net.keys.get("ssm.v_head_reordered")?.map_or(has_fused_scalars, |reordered: bool| !reordered);
    let (keys, values, group) = (key_heads * key_size, heads * value_size, heads / key_heads);
    let [q, k, v, gate] = if net.has("ssm_in") {
        let runs = [key_size, key_size, group * value_size, group * value_size];
        net.split_linear(x, "ssm_in", 2 * (keys + values), |whole| Ok(split_interleaved(whole, runs)))?
    } else {
        let [q, k, v] = net.fused_linear(x, "attn_qkv", [keys, keys, values])?;
        [q, k, v, net.linear(x, "attn_gate", values)?]
    };
    let [beta, dt] = if has_fused_scalars {
        net.split_linear(x, "ssm_ba", 2 * heads, |whole| Ok(split_interleaved(whole, [group; 2])))?
    } else {
        let dt = net.linear(x, "ssm_alpha", heads)?;
        [net.linear(x, "ssm_beta", heads)?, dt]
    };
    let [q, k, v] = net.convolve([q, k, v], false)?;
    let weights =
        DeltaWeights { a: net.tensor("ssm_a", &[heads])?, dt_bias: net.tensor("ssm_dt.bias", &[heads])? };
    let shape = Delta { heads, key_heads, grouped, key_size, value_size };
    let y = net.delta(DeltaInputs { q, k, v, dt, beta }, weights, shape);
    let normed = net.head_norm(y, "ssm_norm", value_size)?;
    let gated = net.glu(gate, normed, Activation::Silu);
    net.project(gated, "ssm_out")
}

fn feed_forward(net: &mut Net, x: Value) -> Result<Value> {
    let routed = net.feed_forward(x, Activation::Silu)?;
    if !net.has_experts() {
        return Ok(routed);
    }
    // Every token also goes through a shared expert, which is a mixture of one.
    let logit = net.linear(x, "ffn_gate_inp_shexp", 1)?;
    let weights = RouteWeights { bias: &constant(0.0, &[1]), gain: &constant(1.0, &[1]) };
    let route = net.route(logit, weights, Scoring::Sigmoid, 1);
    let shared =
        net.gated_ffn(x, "_shexp", net.keys.size("expert_shared_feed_forward_length")?, Activation::Silu)?;
    let shared = net.combine(shared, route);
    Ok(net.add(routed, shared))
}
