//! Gemma 3: a norm on both sides of each branch, and a sliding window in five layers of six.

use gruffle_core::{Activation, Attention, Pairing, Value};

use crate::error::Result;
use crate::model::parts::Net;

pub const PERIOD: usize = 6;

/// Scores are divided by the root of this. Files do not state it, and the 27B model, with 62 layers, has its own.
fn score_divisor(layers: usize, width: usize, heads: usize, head_size: usize) -> usize {
    if layers == 62 { width.div_ceil(heads) } else { head_size }
}

pub fn build(net: &mut Net) -> Result<Value> {
    let global = net.read_rope(Pairing::Halves)?;
    let (local, window) = (net.read_local_rope(global.head_size)?, net.window()?);
    let x = net.embed_tokens();
    let x = net.times_root(x, net.width);
    let x = net.stack(x, |net, x| {
        let x = net.normed_residual(x, ["attn_norm", "post_attention_norm"], |net, x| {
            let (rope, window) = if net.is_local(PERIOD)? { (&local, window) } else { (&global, None) };
            let shape = net.heads()?;
            let divisor = score_divisor(net.layers, net.width, shape.heads, shape.head_size);
            let scale = net.score_scale((divisor as f32).sqrt().recip())?;
            net.normed_attention(x, rope, Attention { scale, window, ..shape })
        })?;
        let x = net.after_mixing(x);
        net.normed_residual(x, ["ffn_norm", "post_ffw_norm"], |net, x| net.feed_forward(x, Activation::Gelu))
    })?;
    net.logits(x, "output_norm")
}
