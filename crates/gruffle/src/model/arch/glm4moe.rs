//! GLM-4.5 to 4.7: attention with partial RoPE, and with QK-norm in the large models, and DeepSeekMoE.

use gruffle_core::{Attention, Pairing, Value};

use super::mtp::{Attend, Layer, Mixer};
use crate::error::Result;
use crate::model::parts::Net;

pub const MTP_LAYER: Layer = Layer {
    mixer: Mixer::Heads { query_rows: 1, attention },
    ffn_norm: "post_attention_norm",
    feed_forward: |net, x| net.deepseek_moe(x),
};

pub fn build(net: &mut Net) -> Result<Value> {
    net.keys.refuse("attention.sliding_window", "a sliding window")?;
    let rope = net.read_rope(Pairing::Halves)?;
    let attend = |net: &mut Net, qkv, shape: Attention| net.attend(qkv, &rope, shape);
    let x = net.embed_tokens();
    let x = net.stack(x, |net, x| {
        let x = net.residual(x, "attn_norm", |net, x| attention(net, x, &attend))?;
        let x = net.select_outputs_if_last(x);
        net.residual(x, "post_attention_norm", Net::deepseek_moe)
    })?;
    net.logits(x, "output_norm")
}

fn attention(net: &mut Net, x: Value, attend: Attend) -> Result<Value> {
    let shape = net.heads()?;
    let qkv = net.qkv(x, shape)?;
    let qkv = if net.has("attn_q_norm") { net.norm_qk(qkv, shape)? } else { qkv };
    let attended = attend(net, qkv, shape);
    net.project(attended, "attn_output")
}
