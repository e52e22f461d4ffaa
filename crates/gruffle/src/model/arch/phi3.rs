//! Phi-3 and Phi-4: Llama's layers with joined matrices, and LongRoPE in the models with a long context.

use gruffle_core::{Activation, Attention, Pairing, Value};

use crate::error::Result;
use crate::model::parts::Net;

pub fn build(net: &mut Net) -> Result<Value> {
    let rope = net.read_long_rope(Pairing::Halves)?;
    let window = net.window()?;
    let x = net.embed_tokens();
    let x = net.stack(x, |net, x| {
        let x = net.residual(x, "attn_norm", |net, x| {
            let shape = Attention { window, ..net.heads()? };
            let qkv = net.joined(x, "attn_qkv", shape.widths())?;
            let attended = net.attend(qkv, &rope, shape);
            net.project(attended, "attn_output")
        })?;
        let x = net.after_mixing(x);
        net.residual(x, "ffn_norm", |net, x| {
            let [gate, up] = net.joined(x, "ffn_up", [net.hidden()?; 2])?;
            let gated = net.glu(gate, up, Activation::Silu);
            net.project(gated, "ffn_down")
        })
    })?;
    net.logits(x, "output_norm")
}
