//! Llama, Mistral, Qwen and Gemma, whose checkpoints name their tensors alike.

use super::builder::GgufBuilder;
use super::json::Json;
use super::rope;
use crate::convert::encode::RowOrder::{Interleaved, Same};
use crate::convert::error::{ConvertError, Result};

/// The differences between the families of decoder-only transformers.
#[derive(Clone, Copy)]
struct Family {
    /// The setting that names the activation, and the value that it must have.
    activation: [&'static str; 2],
    /// Whether RoPE pairs neighbours in GGUF's architecture. In checkpoints it always pairs the halves of a head.
    interleaved_rope: bool,
    /// Whether queries, keys and values have biases.
    biases: bool,
    /// Whether the model has QK-norm.
    head_norms: bool,
    /// A layer's norms after its first, as the checkpoint and as GGUF name them.
    norms: &'static [[&'static str; 2]],
    /// What the model adds to the weights of every norm. Gemma's checkpoints store them minus one.
    norm_offset: f32,
    tied_by_default: bool,
    default_rope_base: f64,
    default_context: usize,
}

/// transformers' default for `sliding_window`, in every family that has one.
const DEFAULT_WINDOW: usize = 4096;

const LLAMA: Family = Family {
    activation: ["hidden_act", "silu"],
    interleaved_rope: true,
    biases: false,
    head_norms: false,
    norms: &[["post_attention_layernorm", "ffn_norm"]],
    norm_offset: 0.0,
    tied_by_default: false,
    default_rope_base: 10_000.0,
    default_context: 2048,
};
const MISTRAL: Family = Family { default_context: 131_072, ..LLAMA };
const QWEN2: Family = Family { interleaved_rope: false, biases: true, default_context: 32_768, ..LLAMA };
const QWEN3: Family = Family { biases: false, head_norms: true, ..QWEN2 };
const GEMMA3: Family = Family {
    activation: ["hidden_activation", "gelu_pytorch_tanh"],
    norms: &[
        ["post_attention_layernorm", "post_attention_norm"],
        ["pre_feedforward_layernorm", "ffn_norm"],
        ["post_feedforward_layernorm", "post_ffw_norm"],
    ],
    norm_offset: 1.0,
    tied_by_default: true,
    default_rope_base: 1e6,
    default_context: 131_072,
    ..QWEN3
};

struct Sizes {
    layers: usize,
    width: usize,
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
}

pub(super) fn llama(config: &Json, model: &mut GgufBuilder) -> Result<()> {
    let is_mistral = config.require::<&str>("model_type")? == "mistral";
    let sizes = describe(config, model, if is_mistral { MISTRAL } else { LLAMA })?;
    // A stated zero keeps the engine from taking the model for Mistral 7B v0.1, whose published files state nothing.
    model.set("attention.sliding_window", 0_u32);
    if is_mistral { sliding_window(config, model, sizes.layers, 0) } else { Ok(()) }
}

pub(super) fn qwen2(config: &Json, model: &mut GgufBuilder) -> Result<()> {
    qwen(config, model, QWEN2)
}

pub(super) fn qwen3(config: &Json, model: &mut GgufBuilder) -> Result<()> {
    qwen(config, model, QWEN3)
}

fn qwen(config: &Json, model: &mut GgufBuilder, family: Family) -> Result<()> {
    let sizes = describe(config, model, family)?;
    local_layers(config)?;
    if config.get("use_sliding_window")? != Some(true) {
        return Ok(());
    }
    sliding_window(config, model, sizes.layers, config.get("max_window_layers")?.unwrap_or(28))
}

/// Gives the window to the layers that `layer_types` names, or else to those from `first_local` on.
fn sliding_window(config: &Json, model: &mut GgufBuilder, layers: usize, first_local: usize) -> Result<()> {
    if config.is_null("sliding_window") {
        return Ok(());
    }
    let local =
        local_layers(config)?.unwrap_or_else(|| (0..layers).map(|layer| layer >= first_local).collect());
    if local.len() != layers {
        return Err(config.invalid(&format!("layer_types has {} entries for {layers} layers", local.len())));
    }
    model.set("attention.sliding_window", config.size("sliding_window", Some(DEFAULT_WINDOW))? as u32);
    if local.contains(&false) {
        model.set("attention.sliding_window_pattern", local);
    }
    Ok(())
}

/// Whether each layer has a sliding window, if the configuration lists that.
fn local_layers(config: &Json) -> Result<Option<Vec<bool>>> {
    let is_local = |kind| match kind {
        "sliding_attention" => Ok(true),
        "full_attention" => Ok(false),
        other => Err(ConvertError::Unsupported(format!("gruffle cannot import {other} in layer_types"))),
    };
    let kinds: Option<Vec<&str>> = config.get("layer_types")?;
    kinds.map(|kinds| kinds.into_iter().map(is_local).collect()).transpose()
}

pub(super) fn gemma3(config: &Json, model: &mut GgufBuilder) -> Result<()> {
    let Sizes { layers, .. } = describe(config, model, GEMMA3)?;
    if config.value("attn_logit_softcapping").is_some() {
        return Err(ConvertError::Unsupported(
            "gruffle cannot run this model's attn_logit_softcapping".into(),
        ));
    }
    let divisor = config.size("query_pre_attn_scalar", Some(256))?;
    model.set("attention.scale", (divisor as f32).sqrt().recip());
    let period = config.size("sliding_window_pattern", Some(6))?;
    match local_layers(config)? {
        Some(local) if !(1..=layers).map(|layer| layer % period != 0).eq(local.iter().copied()) => {
            model.set("attention.sliding_window_pattern", local)
        }
        _ => model.set("attention.sliding_window_pattern", period as u32),
    }
    config.only("use_bidirectional_attention", false)?;
    config.only("rope_parameters.sliding_attention.rope_type", "default")?;
    let local_base = config
        .positive("rope_parameters.sliding_attention.rope_theta")?
        .or(config.positive("rope_local_base_freq")?);
    model.set("rope.freq_base_swa", local_base.unwrap_or(10_000.0) as f32);
    model.set("attention.sliding_window", config.size("sliding_window", Some(DEFAULT_WINDOW))? as u32);
    if let Some(cap) = config.positive("final_logit_softcapping")? {
        model.set("final_logit_softcapping", cap as f32);
    }
    Ok(())
}

fn describe(config: &Json, model: &mut GgufBuilder, family: Family) -> Result<Sizes> {
    let layers = config.size("num_hidden_layers", None)?;
    let vocabulary = config.size("vocab_size", None)?;
    let width = config.size("hidden_size", None)?;
    let hidden = config.size("intermediate_size", None)?;
    let heads = config.size("num_attention_heads", None)?;
    let kv_heads = config.size("num_key_value_heads", Some(heads))?;
    let head_size = config.size("head_dim", Some(width / heads))?;
    let context = config.size("max_position_embeddings", Some(family.default_context))?;
    if !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
        return Err(
            config.invalid(&format!("{heads} heads of {head_size} cannot share {kv_heads} rotary key heads"))
        );
    }
    config.only(family.activation[0], family.activation[1])?;
    config.only("attention_bias", false)?;
    config.only("mlp_bias", false)?;
    config.only("rope_interleaved", false)?;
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

    let sizes = Sizes { layers, width, hidden, heads, kv_heads, head_size };
    let tied = config.get("tie_word_embeddings")?.unwrap_or(family.tied_by_default);
    model.embeddings("model.embed_tokens", [width, vocabulary], tied, |model| {
        (0..layers).try_for_each(|layer| describe_layer(model, family, &sizes, layer))?;
        norm(model, family, "model.norm", "output_norm", width)
    })?;
    rope::describe(config, head_size, context, family.default_rope_base, model)?;
    Ok(sizes)
}

fn describe_layer(model: &mut GgufBuilder, family: Family, sizes: &Sizes, layer: usize) -> Result<()> {
    let Sizes { width, hidden, heads, kv_heads, head_size, .. } = *sizes;
    let names = |from: &str, to: &str| (format!("model.layers.{layer}.{from}"), format!("blk.{layer}.{to}"));
    let head_norms = [["self_attn.q_norm", "attn_q_norm"], ["self_attn.k_norm", "attn_k_norm"]];
    let head_norms = head_norms.iter().filter(|_| family.head_norms).map(|norm| (norm, head_size));
    let norms = [&["input_layernorm", "attn_norm"]].into_iter().chain(family.norms).map(|norm| (norm, width));
    for ([from, to], size) in norms.chain(head_norms) {
        let (from, to) = names(from, to);
        norm(model, family, &from, &to, size)?;
    }
    let queries = heads * head_size;
    let keys = kv_heads * head_size;
    let rotary_order = if family.interleaved_rope { Interleaved { head_size } } else { Same };
    for (from, to, shape, order, biased) in [
        ("self_attn.q_proj", "attn_q", [width, queries], rotary_order, family.biases),
        ("self_attn.k_proj", "attn_k", [width, keys], rotary_order, family.biases),
        ("self_attn.v_proj", "attn_v", [width, keys], Same, family.biases),
        ("self_attn.o_proj", "attn_output", [queries, width], Same, false),
        ("mlp.gate_proj", "ffn_gate", [width, hidden], Same, false),
        ("mlp.up_proj", "ffn_up", [width, hidden], Same, false),
        ("mlp.down_proj", "ffn_down", [hidden, width], Same, false),
    ] {
        let (from, to) = names(from, to);
        model.weight(&from, &to, &shape, order)?;
        if biased {
            model.mapped([&format!("{from}.bias"), &format!("{to}.bias")], [&shape[1..]; 2], |bias| bias)?;
        }
    }
    Ok(())
}

fn norm(model: &mut GgufBuilder, family: Family, from: &str, to: &str, size: usize) -> Result<()> {
    model.mapped([&format!("{from}.weight"), &format!("{to}.weight")], [&[size]; 2], |weight| {
        weight + family.norm_offset
    })
}
