//! Llama and the models that share its layers, such as Mistral and SmolLM.

use gruffle_core::{Activation, Attention, Pairing, Program, ProgramBuilder};

use super::{Keys, Weights, rope};
use crate::Result;

pub fn build(keys: &Keys, weights: &mut Weights) -> Result<Program> {
    keys.refuse("expert_count", "a mixture of experts")?;
    if keys.get("attention.causal")? == Some(false) {
        return Err(keys.unsupported("attention.causal", false, "attention to later tokens"));
    }
    let (width, layers) = (keys.size("embedding_length")?, keys.size("block_count")?);
    let epsilon = keys.positive("attention.layer_norm_rms_epsilon")?;
    let head_size = keys.head_size()?;
    let rope = rope::read(keys, weights, head_size, Pairing::Adjacent)?;
    let embeddings = weights.take("token_embd", &[width, keys.vocabulary()?])?;

    let mut p = ProgramBuilder::default();
    let mut x = p.embed(embeddings);
    for layer in 0..layers {
        let mut weight = |name: &str, shape: &[usize]| weights.take(&format!("blk.{layer}.{name}"), shape);
        let (heads, kv_heads) = keys.heads(layer)?;
        let hidden = keys.layer_size("feed_forward_length", layer)?;

        let normed = p.rms_norm(x, weight("attn_norm", &[width])?, epsilon as f32);
        let q = p.matmul(normed, weight("attn_q", &[width, heads * head_size])?);
        let k = p.matmul(normed, weight("attn_k", &[width, kv_heads * head_size])?);
        let v = p.matmul(normed, weight("attn_v", &[width, kv_heads * head_size])?);
        let (q, k) = (p.rope(q, &rope), p.rope(k, &rope));
        let scale = (head_size as f32).sqrt().recip();
        let attended = p.attention(q, k, v, Attention { heads, kv_heads, head_size, scale });
        let update = p.matmul(attended, weight("attn_output", &[heads * head_size, width])?);
        x = p.add(x, update);

        // Nothing after the last attention mixes tokens, so the rest runs on the output rows alone.
        if layer == layers - 1 {
            x = p.select_outputs(x);
        }

        let normed = p.rms_norm(x, weight("ffn_norm", &[width])?, epsilon as f32);
        let gate = p.matmul(normed, weight("ffn_gate", &[width, hidden])?);
        let up = p.matmul(normed, weight("ffn_up", &[width, hidden])?);
        let gated = p.glu(gate, up, Activation::Silu);
        let update = p.matmul(gated, weight("ffn_down", &[hidden, width])?);
        x = p.add(x, update);
    }
    let normed = p.rms_norm(x, weights.take("output_norm", &[width])?, epsilon as f32);
    let output = weights.optional("output", &[width, embeddings.rows()])?;
    let logits = p.matmul(normed, output.unwrap_or(embeddings));
    Ok(p.finish(logits))
}
