//! Qwen 2 and 2.5, whose queries, keys and values have biases, and Qwen 3, which norms each head instead and
//! may have experts.

use gruffle_core::{Activation, Attention, Pairing, Rope, Value};

use crate::error::Result;
use crate::model::parts::Net;

pub fn build_second(net: &mut Net) -> Result<Value> {
    build(net, Net::plain_attention)
}

pub fn build_third(net: &mut Net) -> Result<Value> {
    build(net, Net::normed_attention)
}

fn build<'a>(
    net: &mut Net<'a>,
    attention: fn(&mut Net<'a>, Value, &Rope, Attention) -> Result<Value>,
) -> Result<Value> {
    let rope = net.read_rope(Pairing::Halves)?;
    let window = net.window()?;
    let x = net.embed_tokens();
    let x = net.stack(x, |net, x| {
        let x = net.residual(x, "attn_norm", |net, x| {
            let window = net.layer_window(window)?;
            attention(net, x, &rope, Attention { window, ..net.heads()? })
        })?;
        let x = net.after_mixing(x);
        net.residual(x, "ffn_norm", |net, x| net.feed_forward(x, Activation::Silu))
    })?;
    net.logits(x, "output_norm")
}
