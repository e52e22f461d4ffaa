//! Mamba, Falcon-Mamba and Mamba-2.

use std::convert::identity;

use super::builder::GgufBuilder;
use super::json::Json;
use crate::convert::encode::RowOrder::Same;
use crate::convert::error::{ConvertError, Result};

/// The context that the file states. Mamba models have no limit, but engines want one.
const CONTEXT: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Sizes {
    width: usize,
    inner: usize,
    taps: usize,
    state: usize,
}

/// Takes the tensors of one layer's mixer.
struct Mixer<'a> {
    model: &'a mut GgufBuilder,
    layer: usize,
}

impl Mixer<'_> {
    fn names(&self, from: &str, to: &str) -> [String; 2] {
        [format!("backbone.layers.{}.mixer.{from}", self.layer), format!("blk.{}.{to}", self.layer)]
    }

    fn matrix(&mut self, from: &str, to: &str, shape: [usize; 2]) -> Result<()> {
        let [from, to] = self.names(from, to);
        self.model.weight(&from, &to, &shape, Same)
    }

    fn mapped(&mut self, from: &str, to: &str, shapes: [&[usize]; 2], map: fn(f32) -> f32) -> Result<()> {
        let [from, to] = self.names(from, to);
        self.model.mapped([&from, &to], shapes, map)
    }

    fn convolution(&mut self, taps: usize, channels: usize) -> Result<()> {
        self.mapped(
            "conv1d.weight",
            "ssm_conv1d.weight",
            [&[taps, 1, channels], &[taps, channels]],
            identity,
        )?;
        self.mapped("conv1d.bias", "ssm_conv1d.bias", [&[channels]; 2], identity)
    }
}

/// The scan's `A` from a checkpoint's `A_log`. GGUF stores `-exp(A_log)`.
fn rate(logarithm: f32) -> f32 {
    -logarithm.exp()
}

pub(super) fn mamba(config: &Json, model: &mut GgufBuilder) -> Result<()> {
    let sizes @ Sizes { width, inner, taps, state } = read_sizes(config, 16)?;
    let rank = match config.value("time_step_rank") {
        Some(rank) if rank != "auto" => config.size("time_step_rank", None)?,
        _ => width.div_ceil(16),
    };
    let is_falcon = config.require::<&str>("model_type")? == "falcon_mamba";
    if is_falcon {
        model.set("ssm.dt_b_c_rms_epsilon", config.positive("mixer_rms_eps")?.unwrap_or(1e-6) as f32);
    }
    model.set("ssm.time_step_rank", rank as u32);
    model.set("ssm.dt_b_c_rms", is_falcon);
    describe(config, model, sizes, true, |mixer| {
        mixer.matrix("in_proj", "ssm_in", [width, 2 * inner])?;
        mixer.convolution(taps, inner)?;
        mixer.matrix("x_proj", "ssm_x", [inner, rank + 2 * state])?;
        mixer.matrix("dt_proj", "ssm_dt", [rank, inner])?;
        mixer.mapped("dt_proj.bias", "ssm_dt.bias", [&[inner]; 2], identity)?;
        mixer.mapped("A_log", "ssm_a", [&[state, inner]; 2], rate)?;
        mixer.mapped("D", "ssm_d", [&[inner]; 2], identity)
    })
}

pub(super) fn mamba2(config: &Json, model: &mut GgufBuilder) -> Result<()> {
    let sizes @ Sizes { width, inner, taps, state } = read_sizes(config, 128)?;
    let heads = config.size("num_heads", Some(128))?;
    let groups = config.size("n_groups", Some(8))?;
    if !inner.is_multiple_of(heads) || !heads.is_multiple_of(groups) {
        return Err(
            config.invalid(&format!("{inner} channels do not divide into {heads} heads in {groups} groups"))
        );
    }
    if config.value("time_step_limit").is_some_and(|limits| limits[0] != 0.0 || limits[1].is_number()) {
        return Err(ConvertError::Unsupported("GGUF's mamba2 cannot express a time_step_limit".into()));
    }
    model.set("ssm.time_step_rank", heads as u32);
    model.set("ssm.group_count", groups as u32);
    let convolved = inner + 2 * groups * state;
    describe(config, model, sizes, false, |mixer| {
        mixer.matrix("in_proj", "ssm_in", [width, inner + convolved + heads])?;
        mixer.convolution(taps, convolved)?;
        mixer.mapped("dt_bias", "ssm_dt.bias", [&[heads]; 2], identity)?;
        mixer.mapped("A_log", "ssm_a", [&[heads], &[1, heads]], rate)?;
        mixer.mapped("D", "ssm_d", [&[heads], &[1, heads]], identity)?;
        mixer.mapped("norm.weight", "ssm_norm.weight", [&[inner], &[inner / groups, groups]], identity)
    })
}

fn read_sizes(config: &Json, default_state: usize) -> Result<Sizes> {
    let width = config.size("hidden_size", None)?;
    let inner = config.size("intermediate_size", Some(config.size("expand", Some(2))? * width))?;
    Ok(Sizes {
        width,
        inner,
        taps: config.size("conv_kernel", Some(4))?,
        state: config.size("state_size", Some(default_state))?,
    })
}

fn epsilon(config: &Json) -> Result<f64> {
    Ok(config.positive("layer_norm_epsilon")?.unwrap_or(1e-5))
}

fn describe(
    config: &Json,
    model: &mut GgufBuilder,
    Sizes { width, inner, taps, state }: Sizes,
    tied_by_default: bool,
    describe_mixer: impl Fn(&mut Mixer) -> Result<()>,
) -> Result<()> {
    config.only("hidden_act", "silu")?;
    config.only("use_bias", false)?;
    config.only("use_conv_bias", true)?;
    let layers = config.size("num_hidden_layers", None)?;
    let vocabulary = config.size("vocab_size", None)?;
    // Other engines expect the two zeros.
    for (key, size) in [
        ("block_count", layers),
        ("context_length", CONTEXT),
        ("embedding_length", width),
        ("feed_forward_length", 0),
        ("attention.head_count", 0),
        ("ssm.conv_kernel", taps),
        ("ssm.inner_size", inner),
        ("ssm.state_size", state),
    ] {
        model.set(key, size as u32);
    }
    model.set("attention.layer_norm_rms_epsilon", epsilon(config)? as f32);
    let tied = config.get("tie_word_embeddings")?.unwrap_or(tied_by_default);
    model.embeddings("backbone.embeddings", [width, vocabulary], tied, |model| {
        for layer in 0..layers {
            model.weight(
                &format!("backbone.layers.{layer}.norm"),
                &format!("blk.{layer}.attn_norm"),
                &[width],
                Same,
            )?;
            let mut mixer = Mixer { model, layer };
            describe_mixer(&mut mixer)?;
            mixer.matrix("out_proj", "ssm_out", [inner, width])?;
        }
        model.weight("backbone.norm_f", "output_norm", &[width], Same)
    })
}
