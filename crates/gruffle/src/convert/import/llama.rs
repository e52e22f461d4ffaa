//! Llama and Mistral.

use super::json::Json;
use super::{Model, rope};
use crate::convert::encode::RowOrder::{Interleaved, Same};
use crate::convert::error::Result;

const EMBEDDINGS: &str = "model.embed_tokens";

pub(super) fn describe(config: &Json, model: &mut Model) -> Result<()> {
    let layers = config.size("num_hidden_layers", None)?;
    let vocabulary = config.size("vocab_size", None)?;
    let width = config.size("hidden_size", None)?;
    let hidden = config.size("intermediate_size", None)?;
    let heads = config.size("num_attention_heads", None)?;
    let kv_heads = config.size("num_key_value_heads", Some(heads))?;
    let head_size = config.size("head_dim", Some(width / heads))?;
    let context = config.size("max_position_embeddings", Some(2048))?;
    if !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
        return Err(
            config.invalid(&format!("{heads} heads of {head_size} cannot share {kv_heads} rotary key heads"))
        );
    }
    config.only("hidden_act", "silu")?;
    config.only("attention_bias", false)?;
    config.only("mlp_bias", false)?;
    config.only("rope_interleaved", false)?;
    if let Some(window) = config.get::<usize>("sliding_window")?.filter(|&window| window < context) {
        tracing::warn!("GGUF's llama has no sliding window, so results will differ beyond {window} tokens");
    }

    for (key, size) in [
        ("block_count", layers),
        ("context_length", context),
        ("vocab_size", vocabulary),
        ("embedding_length", width),
        ("feed_forward_length", hidden),
        ("attention.head_count", heads),
        ("attention.head_count_kv", kv_heads),
        ("attention.key_length", head_size),
        ("attention.value_length", head_size),
    ] {
        model.set(key, size as u32);
    }
    model.set("attention.layer_norm_rms_epsilon", config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32);

    let tied = config.get("tie_word_embeddings")?.unwrap_or(false);
    let shares_embeddings =
        tied && model.checkpoint.discard_copy("lm_head.weight", &format!("{EMBEDDINGS}.weight"));
    model.weight(EMBEDDINGS, "token_embd", &[width, vocabulary], Same)?;
    let (queries, keys) = (heads * head_size, kv_heads * head_size);
    for layer in 0..layers {
        for (from, to, shape, order) in [
            ("input_layernorm", "attn_norm", &[width][..], Same),
            ("self_attn.q_proj", "attn_q", &[width, queries], Interleaved { head_size }),
            ("self_attn.k_proj", "attn_k", &[width, keys], Interleaved { head_size }),
            ("self_attn.v_proj", "attn_v", &[width, keys], Same),
            ("self_attn.o_proj", "attn_output", &[queries, width], Same),
            ("post_attention_layernorm", "ffn_norm", &[width], Same),
            ("mlp.gate_proj", "ffn_gate", &[width, hidden], Same),
            ("mlp.up_proj", "ffn_up", &[width, hidden], Same),
            ("mlp.down_proj", "ffn_down", &[hidden, width], Same),
        ] {
            model.weight(
                &format!("model.layers.{layer}.{from}"),
                &format!("blk.{layer}.{to}"),
                shape,
                order,
            )?;
        }
    }
    model.weight("model.norm", "output_norm", &[width], Same)?;
    if !shares_embeddings {
        model.weight("lm_head", "output", &[width, vocabulary], Same)?;
    }
    rope::describe(config, head_size, context, model)
}
