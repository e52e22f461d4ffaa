//! The flags that override a model's own keys: its RoPE, and any key by name.

use anyhow::{Context, Result, bail, ensure};
use gruffle_gguf::{Metadata, Value};

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Overriding the model")]
pub struct OverrideFlags {
    /// How RoPE is stretched over a longer context [default: the model's, or linear]
    #[arg(long, value_name = "KIND", value_parser = ["none", "linear", "yarn"])]
    rope_scaling: Option<String>,
    /// By how much it is stretched, and the context with it [default: the model's]
    #[arg(long, value_name = "X", value_parser = parse_size, overrides_with = "rope_freq_scale")]
    rope_scale: Option<f32>,
    /// The inverse of --rope-scale
    #[arg(long, value_name = "X", value_parser = parse_size)]
    rope_freq_scale: Option<f32>,
    /// The base of RoPE's frequencies [default: the model's]
    #[arg(long, value_name = "X", value_parser = parse_size)]
    rope_freq_base: Option<f32>,
    /// The context before it was stretched [default: the model's]
    #[arg(long, value_name = "N")]
    yarn_orig_ctx: Option<u32>,
    /// How far YaRN spares the quick frequencies; 0 is linear scaling [default: 1]
    #[arg(long, value_name = "X")]
    yarn_ext_factor: Option<f32>,
    /// A further factor on queries and keys [default: 1]
    #[arg(long, value_name = "X")]
    yarn_attn_factor: Option<f32>,
    /// YaRN spares the pairs with more turns than this in the original context [default: the model's, or 32]
    #[arg(long, value_name = "X")]
    yarn_beta_fast: Option<f32>,
    /// YaRN fully slows the pairs with fewer turns than this [default: the model's, or 1]
    #[arg(long, value_name = "X")]
    yarn_beta_slow: Option<f32>,
    /// Read the file as if a key had this value; the types are int, float, bool and str
    #[arg(long, value_name = "KEY=TYPE:VALUE,..", value_delimiter = ',', value_parser = parse_key)]
    override_kv: Vec<(String, Value)>,
}

impl OverrideFlags {
    pub fn apply(&self, metadata: &mut Metadata) -> gruffle::Result<()> {
        let context = self.apply_rope(metadata)?;
        for (key, value) in context.iter().chain(&self.override_kv) {
            metadata.insert(key, value.clone());
        }
        Ok(())
    }

    /// Returns the key and the value of the context, if RoPE is stretched beyond the trained one.
    fn apply_rope(&self, metadata: &mut Metadata) -> gruffle::Result<Option<(String, Value)>> {
        // A file without these two keys is refused later, with a better reason than could be given here.
        let architecture =
            metadata.get::<&str>("general.architecture").ok().flatten().unwrap_or_default().to_owned();
        let key = |name: &str| format!("{architecture}.{name}");
        let Ok(Some(trained)) = metadata.get::<u32>(&key("context_length")) else { return Ok(None) };
        // llama.cpp's default for "the model's own" is 0 for some of these flags, and -1 for the others.
        let given = |flag: Option<f32>| flag.filter(|&value| value > 0.0);
        let factor = given(self.rope_scale).or(given(self.rope_freq_scale).map(f32::recip));
        let stated_factor = given(metadata.get(&key("rope.scaling.factor"))?).unwrap_or(1.0);
        let stated_kind = metadata.get::<&str>(&key("rope.scaling.type"))?.filter(|&kind| kind != "none");
        let implied_kind = factor.map(|_| stated_kind.unwrap_or("linear").to_owned());
        let kind = self.rope_scaling.clone().or(implied_kind);
        let attention = metadata.get::<f32>(&key("rope.scaling.attn_factor"))?.unwrap_or(1.0);
        for (name, value) in [
            ("rope.freq_base", given(self.rope_freq_base)),
            ("rope.scaling.factor", factor),
            (
                "rope.scaling.attn_factor",
                given(self.yarn_attn_factor).filter(|&it| it != 1.0).map(|it| it * attention),
            ),
            ("rope.scaling.yarn_ext_factor", self.yarn_ext_factor.filter(|&it| it >= 0.0)),
            ("rope.scaling.yarn_beta_fast", given(self.yarn_beta_fast)),
            ("rope.scaling.yarn_beta_slow", given(self.yarn_beta_slow)),
        ] {
            if let Some(value) = value {
                metadata.insert(key(name), value);
            }
        }
        let original_key = key("rope.scaling.original_context_length");
        let original = self.yarn_orig_ctx.filter(|&tokens| tokens > 0).or(metadata.get(&original_key)?);
        // Without this key YaRN would take the context below, which is already stretched.
        if let Some(tokens) = original.or((kind.as_deref() == Some("yarn")).then_some(trained)) {
            metadata.insert(original_key, tokens);
        }
        let unstretched = original.map_or(trained as f32 / stated_factor, |tokens| tokens as f32);
        let stretched =
            factor.filter(|_| kind.as_deref() != Some("none")).map(|factor| (unstretched * factor).round());
        if let Some(kind) = kind {
            metadata.insert(key("rope.scaling.type"), kind);
        }
        Ok(stretched
            .filter(|&tokens| tokens > trained as f32)
            .map(|tokens| (key("context_length"), (tokens as u32).into())))
    }
}

fn parse_size(text: &str) -> Result<f32> {
    let number: f32 = text.parse()?;
    ensure!(number >= 0.0 && number.is_finite(), "it must be a positive number, or 0 for the model's own");
    Ok(number)
}

fn parse_key(text: &str) -> Result<(String, Value)> {
    let parts = text.split_once('=').and_then(|(key, typed)| Some((key, typed.split_once(':')?)));
    let (key, (kind, value)) = parts.context("it must be like llama.context_length=int:8192")?;
    let value = match kind {
        "int" => value.parse::<i64>()?.into(),
        "float" => value.parse::<f32>()?.into(),
        "bool" => value.parse::<bool>()?.into(),
        "str" => value.into(),
        _ => bail!("the type must be int, float, bool or str"),
    };
    Ok((key.into(), value))
}
