//! The flags that size an engine.

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use gruffle::{CacheType, Device, Model, Options};

use super::device::DeviceFlags;

#[derive(clap::Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineFlags {
    /// The most tokens in a sequence; 0 is all that the model was trained for
    #[arg(short, long = "ctx-size", value_name = "N")]
    pub context: Option<usize>,
    /// The most tokens in a step [default: 4096 on a GPU, 512 on the CPU]
    #[arg(long, value_name = "N")]
    ubatch_size: Option<NonZeroUsize>,
    /// Caps the step too
    #[arg(short, long, value_name = "N")]
    batch_size: Option<NonZeroUsize>,
    /// Layers on the GPU: all, or 0 for the CPU
    #[arg(long, alias = "n-gpu-layers", value_name = "N", value_parser = parse_layers)]
    gpu_layers: Option<usize>,
    /// The type of cached keys: f16 or q8_0
    #[arg(long, value_name = "TYPE", default_value_t)]
    cache_type_k: CacheType,
    /// The type of cached values: f16 or q8_0
    #[arg(long, value_name = "TYPE", default_value_t)]
    cache_type_v: CacheType,
    #[command(flatten)]
    device: DeviceFlags,
}

impl EngineFlags {
    pub fn options(&self, model: &Model) -> Result<Options> {
        let mut options = self.device.options().cache_types(self.cache_type_k, self.cache_type_v);
        let layers = model.layers();
        match (self.gpu_layers, self.device.device) {
            (Some(0), Device::Auto) => options = options.device(Device::Cpu),
            (Some(count), device) if count < layers && device != Device::Cpu => bail!(
                "-ngl {count} would leave some of the {layers} layers off the GPU, which is not supported: \
                 drop -ngl, or use --device cpu"
            ),
            _ => {}
        }
        if let Some(tokens) = self.ubatch_size {
            options = options.step_tokens(tokens.get());
        }
        if let Some(tokens) = self.batch_size {
            options = options.step_tokens_at_most(tokens.get());
        }
        Ok(match self.context {
            Some(tokens) => options.context(tokens),
            None => options,
        })
    }
}

fn parse_layers(text: &str) -> Result<usize> {
    Ok(if matches!(text, "all" | "auto" | "-1") { usize::MAX } else { text.parse()? })
}
