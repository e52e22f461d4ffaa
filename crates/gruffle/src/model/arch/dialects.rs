//! Keys that converters spell differently or leave out, and keys that ask for what gruffle does not compute.
//!
//! A key that nothing reads raises no error, as an unread tensor does. So each one that is known to change a model's
//! results is renamed or refused here, before an architecture can put a default in its place.

use gruffle_core::Tensor;
use gruffle_gguf::Metadata;

use crate::error::{Error, Result};
use crate::model::parts::Keys;

/// Ollama's name for a key, and the usual one.
const SYNONYMS: &[(&str, &str)] = &[
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("norm_top_k_prob", "expert_weights_norm"),
];

/// Keys that turn a feature on unless they are zero.
const UNSUPPORTED_SWITCHES: &[(&str, &str)] = &[
    ("attn_logit_softcapping", "a soft cap on attention scores"),
    ("attention.clamp_kqv", "clamping queries, keys and values"),
    ("attention.max_alibi_bias", "ALiBi"),
    ("attention.temperature_scale", "an attention temperature that grows with the position"),
    ("rope.scaling_beta", "an attention temperature that grows with the position"),
];

/// Keys that turn a feature on unless they are zero or one.
const UNSUPPORTED_FACTORS: &[(&str, &str)] = &[
    ("embedding_scale", "a factor on the embeddings"),
    ("residual_scale", "a factor on residual branches"),
    ("logit_scale", "a factor on the logits"),
    ("rope.freq_scale", "this spelling of RoPE scaling"),
];

/// Keys that turn a feature on if they are false.
const REQUIRED_FLAGS: &[(&str, &str)] = &[
    ("attention.causal", "attention to later tokens"),
    ("ssm.v_head_reordered", "the checkpoint's order of value heads"),
];

/// The architecture's own keys under their usual names, or the reason why the file would run wrongly.
pub fn standard_keys(metadata: &Metadata, architecture: &str, tensors: &[Tensor]) -> Result<Metadata> {
    refuse_encoders(tensors)?;
    let name = |key: &str| format!("{architecture}.{key}");
    let mut standard = metadata.clone();
    for (synonym, usual) in SYNONYMS {
        if let (Some(value), None) = (metadata.value(&name(synonym)), metadata.value(&name(usual))) {
            standard.insert(name(usual), value.clone());
        }
    }
    let keys = Keys::new(metadata, architecture);
    if architecture == "gemma3" && keys.has("rope.global.freq_base") {
        // Ollama's converter writes Gemma 2's soft cap for a Gemma 3 that has none.
        if keys.get("final_logit_softcapping")? == Some(30.0_f32) {
            standard.remove(&name("final_logit_softcapping"));
        }
        // Ollama's converter also leaves out the RoPE scaling that the models with the long context have.
        if keys.size("context_length")? > 32_768 {
            keys.positive("rope.scaling.factor")?;
        }
    }
    refuse_features(Keys::new(&standard, architecture))?;
    require_rope(Keys::new(&standard, architecture), architecture)?;
    Ok(standard)
}

/// Refuses a file with a vision or audio encoder inside. Skipping those tensors is not enough, since such files leave
/// out settings of the language model too.
fn refuse_encoders(tensors: &[Tensor]) -> Result<()> {
    let is_encoders =
        |tensor: &&Tensor| ["v.", "a.", "mm."].iter().any(|prefix| tensor.name.starts_with(prefix));
    match tensors.iter().find(is_encoders) {
        Some(tensor) => Err(Error::Unsupported(format!(
            "a file with a vision or audio encoder inside ({}), as Ollama packs them, is not supported: use a GGUF \
             file of the language model alone",
            tensor.name
        ))),
        None => Ok(()),
    }
}

fn refuse_features(keys: Keys) -> Result<()> {
    for (key, feature) in UNSUPPORTED_SWITCHES {
        keys.refuse(key, feature)?;
    }
    for (key, feature) in UNSUPPORTED_FACTORS {
        if keys.get(key)? != Some(1.0_f32) {
            keys.refuse(key, feature)?;
        }
    }
    for (key, feature) in REQUIRED_FLAGS {
        if keys.get(key)? == Some(false) {
            return Err(keys.unsupported(key, false, feature));
        }
    }
    Ok(())
}

/// Demands the RoPE keys whose defaults would be a guess. The defaults fit only Llama and Phi-3, whose old files state
/// nothing.
fn require_rope(keys: Keys, architecture: &str) -> Result<()> {
    if matches!(architecture, "mamba" | "mamba2" | "nemotron_h" | "nemotron_h_moe") {
        return Ok(());
    }
    if !matches!(architecture, "llama" | "phi3") {
        keys.positive("rope.freq_base")?;
    }
    if matches!(architecture, "qwen35" | "qwen35moe") {
        keys.size("rope.dimension_count")?;
    }
    // A factor alone means linear scaling, but with an original context it may mean YaRN.
    let is_scaled = keys.positive_if_set("rope.scaling.factor")?.is_some_and(|factor| factor != 1.0);
    if is_scaled && keys.has("rope.scaling.original_context_length") {
        keys.require::<&str>("rope.scaling.type")?;
    }
    Ok(())
}
