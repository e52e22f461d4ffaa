//! gpt-oss: attention with sinks and a window in every other layer, and experts with biases.

use gruffle_core::{Activation, Attention, Pairing, Value};

use crate::error::Result;
use crate::model::parts::{Net, RopeRules};

pub fn build(net: &mut Net) -> Result<Value> {
    let rope = net.read_rope(RopeRules { rounds_yarn: false, ..Pairing::Halves.into() })?;
    let window = net.window()?;
    let x = net.embed_tokens();
    let x = net.stack(x, |net, x| {
        let x = net.residual(x, "attn_norm", |net, x| {
            let shape = Attention { window: if net.is_local(2)? { window } else { None }, ..net.heads()? };
            let [q, k, v] = net.qkv(x, shape)?;
            let [q, k] = [q, k].map(|x| net.rope(x, &rope));
            let sinks = net.weight("attn_sinks", &[shape.heads])?;
            let attended = net.attention_with_sinks([q, k, v], Some(sinks), shape);
            net.project(attended, "attn_output")
        })?;
        let x = net.select_outputs_if_last(x);
        net.residual(x, "post_attention_norm", |net, x| net.feed_forward(x, Activation::ClampedSilu))
    })?;
    net.logits(x, "output_norm")
}
