//! DeepSeek V2 and V3, and GLM-4.7-Flash and Mistral Small 4, which share their layers: latent attention and DeepSeekMoE.

use gruffle_core::Value;

use super::mtp::{Layer, Mixer};
use crate::error::Result;
use crate::model::parts::Net;

pub const MTP_LAYER: Layer =
    Layer { mixer: Mixer::Latent, ffn_norm: "ffn_norm", feed_forward: |net, x| net.deepseek_moe(x) };

pub fn build(net: &mut Net) -> Result<Value> {
    net.keys.refuse("attention.sliding_window", "a sliding window")?;
    let latent = net.read_latent()?;
    let x = net.embed_tokens();
    let x = net.stack(x, |net, x| {
        let cache = net.cache(latent.shape);
        let x = net.residual(x, "attn_norm", |net, x| net.latent_block(x, &latent, cache))?;
        let x = net.select_outputs_if_last(x);
        net.residual(x, "ffn_norm", Net::deepseek_moe)
    })?;
    net.logits(x, "output_norm")
}
