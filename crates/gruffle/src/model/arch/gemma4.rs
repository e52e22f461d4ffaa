//! Gemma 4. The small models have an input for each layer, and share keys and values between layers. Others have
//! experts beside each feed-forward.

use gruffle_core::{Activation, Attention, Pairing, Rope, Runs, Scoring, Value};

use super::gemma3::PERIOD;
use crate::error::Result;
use crate::model::parts::{Net, constant, floats};

/// The layers with a window, or those without.
struct Kind {
    rope: Rope,
    window: Option<usize>,
    /// The latest attention of this kind that has its own keys and values.
    storing: Option<(Value, Attention)>,
}

pub fn build(net: &mut Net) -> Result<Value> {
    let local_rope = net.read_local_rope(net.keys.size("attention.key_length_swa")?)?;
    let mut local = Kind { rope: local_rope, window: net.window()?, storing: None };
    let mut global = Kind { rope: net.read_rope(Pairing::Halves)?, window: None, storing: None };
    let x = net.embed_tokens();
    let x = net.times_root(x, net.width);
    let input_width = net.keys.count("embedding_length_per_layer_input")?;
    let inputs = (input_width > 0).then(|| layer_inputs(net, x, input_width)).transpose()?;

    let x = net.stack(x, |net, x| {
        let kind = if net.is_local(PERIOD)? { &mut local } else { &mut global };
        let x =
            net.normed_residual(x, ["attn_norm", "post_attention_norm"], |net, x| attention(net, x, kind))?;
        let x = net.after_mixing(x);
        let x = net
            .normed_residual(x, ["ffn_norm", "post_ffw_norm"], |net, normed| feed_forward(net, x, normed))?;
        let x = inputs.map_or(Ok(x), |inputs| add_layer_input(net, x, inputs, input_width))?;
        let scale = net.optional_tensor("layer_output_scale.weight", &[1])?;
        Ok(scale.map_or(x, |scale| net.scale(x, floats(scale)[0])))
    })?;
    net.logits(x, "output_norm")
}

fn attention(net: &mut Net, x: Value, kind: &mut Kind) -> Result<Value> {
    let scale = net.score_scale(1.0)?;
    let shape = Attention { head_size: kind.rope.head_size, scale, window: kind.window, ..net.heads()? };
    let q = net.linear(x, "attn_q", shape.widths()[0])?;
    let q = net.head_norm(q, "attn_q_norm", shape.head_size)?;
    let q = net.rope(q, &kind.rope);
    let (sharing_key, layers_left) = ("attention.shared_kv_layers", net.layers - net.layer());
    let sharing = net.keys.count(sharing_key)?;
    let attended = match kind.storing {
        _ if layers_left > sharing => {
            let [k, v] = keys_and_values(net, x, &kind.rope, shape)?;
            kind.storing.insert((net.attention(q, k, v, shape), shape)).0
        }
        Some((earlier, stored)) if stored == shape => {
            // Some checkpoints have these all the same.
            ["attn_k", "attn_v", "attn_k_norm"].into_iter().for_each(|name| net.skip(name));
            net.shared_attention(q, earlier)
        }
        _ => {
            return Err(net.keys.wrong(
                sharing_key,
                sharing,
                "few enough that each has an earlier layer like it",
            ));
        }
    };
    net.project(attended, "attn_output")
}

fn keys_and_values(net: &mut Net, x: Value, rope: &Rope, shape: Attention) -> Result<[Value; 2]> {
    let ([_, width, _], epsilon) = (shape.widths(), net.epsilon);
    let k = net.linear(x, "attn_k", width)?;
    let v = if net.has("attn_v") { net.linear(x, "attn_v", width)? } else { k };
    let k = net.head_norm(k, "attn_k_norm", shape.head_size)?;
    Ok([net.rope(k, rope), net.group_norm(v, &constant(1.0, &[shape.head_size, shape.kv_heads]), epsilon)])
}

/// The router and the experts each have their own norm of `x`.
fn feed_forward(net: &mut Net, x: Value, normed: Value) -> Result<Value> {
    let dense = net.gated_unit(normed, "", net.hidden()?, Activation::Gelu)?;
    if !net.has_experts() {
        return Ok(dense);
    }
    let (gain, epsilon) = (net.tensor("ffn_gate_inp.scale", &[net.width])?, net.epsilon);
    let steering = net.rms_norm(x, gain, epsilon);
    let steering = net.over_root(steering, net.width);
    let route = net.router(steering, Scoring::Softmax)?;
    let input = net.norm(x, "pre_ffw_norm_2")?;
    let routed = net.gated_experts(input, route, Activation::Gelu)?;
    let (dense, routed) = (net.norm(dense, "post_ffw_norm_1")?, net.norm(routed, "post_ffw_norm_2")?);
    Ok(net.add(dense, routed))
}

/// All layers' inputs side by side: the token's row of a second table, and a projection of its embedding.
fn layer_inputs(net: &mut Net, x: Value, width: usize) -> Result<Value> {
    let all = net.layers * width;
    let table = net.weight("per_layer_token_embd", &[all, net.keys.vocabulary()?])?;
    let looked_up = net.embed(table);
    let looked_up = net.times_root(looked_up, width);
    let projected = net.linear(x, "per_layer_model_proj", all)?;
    let projected = net.over_root(projected, net.width);
    let projected = net.head_norm(projected, "per_layer_proj_norm", width)?;
    let sum = net.add(looked_up, projected);
    Ok(net.over_root(sum, 2))
}

fn add_layer_input(net: &mut Net, x: Value, inputs: Value, width: usize) -> Result<Value> {
    let runs = Runs { start: net.layer() * width, length: width, period: net.layers * width };
    let input = net.columns(inputs, runs);
    let (input, gate) = (net.after_mixing(input), net.linear(x, "inp_gate", width)?);
    let gated = net.glu(gate, input, Activation::Gelu);
    let update = net.project(gated, "proj")?;
    let update = net.norm(update, "post_norm")?;
    Ok(net.add(x, update))
}
