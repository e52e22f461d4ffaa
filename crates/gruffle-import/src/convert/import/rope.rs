//! The settings of rotary embeddings, as versions 4 and 5 of transformers spell them.

use std::f64::consts::TAU;

use super::builder::GgufBuilder;
use super::json::Json;
use crate::convert::error::{ConvertError, Result};

/// RoPE's settings in `config.json`. transformers 5 has them all in `rope_parameters`, and version 4 has
/// `rope_scaling`, with the rest at the top.
struct Settings<'a>(&'a Json);

impl Settings<'_> {
    fn key(&self, name: &str) -> String {
        let mut spellings = ["rope_scaling.", "rope_parameters.full_attention.", "rope_parameters.", ""]
            .into_iter()
            .map(|at| format!("{at}{name}"));
        spellings.find(|key| self.0.value(key).is_some()).unwrap_or_else(|| name.to_owned())
    }

    fn positive(&self, name: &str) -> Result<Option<f64>> {
        self.0.positive(&self.key(name))
    }

    fn require(&self, name: &str) -> Result<f64> {
        self.positive(name)?.ok_or_else(|| self.0.invalid(&format!("the RoPE scaling lacks {name}")))
    }
}

pub(super) fn describe(
    config: &Json,
    head_size: usize,
    context: usize,
    default_base: f64,
    model: &mut GgufBuilder,
) -> Result<()> {
    let rope = Settings(config);
    config.only(&rope.key("partial_rotary_factor"), 1.0)?;
    let base = rope.positive("rope_theta")?.unwrap_or(default_base);
    let original = config.size(&rope.key("original_max_position_embeddings"), Some(context))?;
    model.set("rope.dimension_count", head_size as u32);
    model.set("rope.freq_base", base as f32);
    match config.get(&rope.key("rope_type"))?.or(config.get(&rope.key("type"))?).unwrap_or("default") {
        "default" => {}
        "linear" => {
            model.set("rope.scaling.type", "linear");
            model.set("rope.scaling.factor", rope.require("factor")? as f32);
        }
        "yarn" => yarn(&rope, original, context, model)?,
        "llama3" => model.computed(
            "rope_freqs.weight",
            &[head_size / 2],
            &llama3_factors(&rope, base, head_size, original)?,
        ),
        other => {
            let reason =
                format!("gruffle cannot import {other} RoPE scaling; it imports linear, yarn and llama3");
            return Err(ConvertError::Unsupported(reason));
        }
    }
    Ok(())
}

fn yarn(rope: &Settings, original: usize, context: usize, model: &mut GgufBuilder) -> Result<()> {
    rope.0.only(&rope.key("truncate"), true)?;
    let factor = rope.positive("factor")?.unwrap_or(context as f64 / original as f64);
    model.set("rope.scaling.type", "yarn");
    model.set("rope.scaling.factor", factor as f32);
    model.set("rope.scaling.original_context_length", original as u32);
    for name in ["beta_fast", "beta_slow"] {
        if let Some(rotations) = rope.positive(name)? {
            model.set(&format!("rope.scaling.yarn_{name}"), rotations as f32);
        }
    }
    let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.ln().max(0.0);
    let weight =
        |name| Ok::<_, ConvertError>(rope.0.get::<f64>(&rope.key(name))?.filter(|&weight| weight > 0.0));
    let ratio = weight("mscale")?.zip(weight("mscale_all_dim")?).map(|(a, b)| magnitude(a) / magnitude(b));
    // Transformers' factor replaces YaRN's own magnitude, and GGUF's multiplies it.
    if let Some(wanted) = rope.positive("attention_factor")?.or(ratio) {
        model.set("rope.scaling.attn_factor", (wanted / magnitude(1.0)) as f32);
    }
    Ok(())
}

/// Llama 3's divisor for each frequency: 1 if it rotated often within the original context, the full factor if it
/// hardly did, and a blend between.
fn llama3_factors(rope: &Settings, base: f64, head_size: usize, original: usize) -> Result<Vec<f32>> {
    let factor = rope.require("factor")?;
    let few = rope.require("low_freq_factor")?;
    let many = rope.require("high_freq_factor")?;
    if many < few {
        return Err(rope.0.invalid("high_freq_factor is less than low_freq_factor"));
    }
    let divisor = |pair: usize| {
        let rotations = original as f64 * base.powf(-2.0 * pair as f64 / head_size as f64) / TAU;
        let kept = if rotations >= many { 1.0 } else { ((rotations - few) / (many - few)).max(0.0) };
        (kept + (1.0 - kept) / factor).recip() as f32
    };
    Ok((0..head_size / 2).map(divisor).collect())
}
