//! Qwen 3.5: Gated DeltaNet layers, and gated attention in every fourth.

use gruffle_core::{
    Activation, Attention, Delta, DeltaInputs, DeltaWeights, Pairing, RouteWeights, Scan, Scoring, Value,
};

use crate::error::Result;
use crate::model::parts::{Net, constant, split_interleaved};

pub fn build(net: &mut Net) -> Result<Value> {
    net.keys.refuse("attention.sliding_window", "a sliding window")?;
    // M-RoPE rotates pairs by time, height or width. In text all three are the position, so it is plain RoPE.
    let rope = net.read_rope(Pairing::Halves)?;
    let interval = net.keys.optional_size("full_attention_interval")?.unwrap_or(4);
    let x = net.embed_tokens();
    let x = net.stack(x, |net, x| {
        let x = net.residual(x, "attn_norm", |net, x| match (net.layer() + 1) % interval {
            0 => gated_attention(net, x, |net, qkv, shape| net.attend(qkv, &rope, shape)),
            _ => delta_net(net, x),
        })?;
        let x = net.select_outputs_if_last(x);
        net.residual(x, "post_attention_norm", feed_forward)
    })?;
    net.logits(x, "output_norm")
}

/// `attend` takes the normed queries, keys and values through RoPE and attention.
pub fn gated_attention(
    net: &mut Net,
    x: Value,
    attend: impl FnOnce(&mut Net, [Value; 3], Attention) -> Value,
) -> Result<Value> {
    let shape = net.heads()?;
    let [queries, keys, values] = shape.widths();
    // Each head's rows for its query are followed by those for its gate.
    let both = net.weight("attn_q", &[net.width, 2 * queries])?;
    let [q, gate] = net.matmuls(x, "attn_q", split_interleaved(both, shape.head_size))?;
    let qkv = [q, net.linear(x, "attn_k", keys)?, net.linear(x, "attn_v", values)?];
    let qkv = net.norm_qk(qkv, shape)?;
    let attended = attend(net, qkv, shape);
    let gated = net.glu(gate, attended, Activation::Sigmoid);
    net.project(gated, "attn_output")
}

fn delta_net(net: &mut Net, x: Value) -> Result<Value> {
    let Scan { heads, head_size: value_size, state_size: key_size, groups: key_heads } = net.state_shape()?;
    let keys = key_heads * key_size;
    let values = heads * value_size;
    let qkv = net.fused_linear(x, "attn_qkv", [keys, keys, values])?;
    let gate = net.linear(x, "attn_gate", values)?;
    let dt = net.linear(x, "ssm_alpha", heads)?;
    let beta = net.linear(x, "ssm_beta", heads)?;
    let [q, k, v] = net.convolve(qkv, false)?;
    let weights =
        DeltaWeights { a: net.tensor("ssm_a", &[heads])?, dt_bias: net.tensor("ssm_dt.bias", &[heads])? };
    let shape = Delta { heads, key_heads, key_size, value_size };
    let y = net.delta(DeltaInputs { q, k, v, dt, beta }, weights, shape);
    let normed = net.head_norm(y, "ssm_norm", value_size)?;
    let gated = net.glu(gate, normed, Activation::Silu);
    net.project(gated, "ssm_out")
}

pub fn feed_forward(net: &mut Net, x: Value) -> Result<Value> {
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
