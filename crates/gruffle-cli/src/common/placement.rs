//! The flags that override the memory plan.

use anyhow::{Context, Result, ensure};
use clap::ArgAction::Set;
use gruffle::{Model, Options, unstable};
use tracing::info;

use super::tensor_rules::{self, TensorRule};

#[derive(clap::Args)]
#[command(next_help_heading = "Placement")]
pub struct PlacementFlags {
    /// The most to take on each GPU, as 8G or 7500M [default: nearly all that is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    pub gpu_memory: Option<usize>,
    /// Layers whose weights are on the GPUs: auto is as many as fit, and 0 the CPU alone
    #[arg(long, alias = "n-gpu-layers", value_name = "N|auto|all", value_parser = parse_layers, default_value = "auto")]
    gpu_layers: Layers,
    /// Keep all experts in host memory
    #[arg(long, overrides_with = "n_cpu_moe")]
    cpu_moe: bool,
    /// Keep the experts of the first N layers in host memory
    #[arg(long, value_name = "N")]
    n_cpu_moe: Option<usize>,
    /// The most that the GPU caches of experts in host memory; 0 leaves whole layers of them to the CPU [default: all the room that is left, or 0 with -ngl N or a flag that places experts]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, overrides_with = "moe_cache_mib")]
    expert_cache: Option<usize>,
    /// The same in MiB
    #[arg(long, value_name = "N", hide = true)]
    moe_cache_mib: Option<u32>,
    /// Keep as many bytes of experts in host memory as these patterns match, as in exps=CPU
    #[arg(long, value_name = "REGEX=CPU,..", value_delimiter = ',', value_parser = TensorRule::parse)]
    override_tensor: Vec<TensorRule>,
    /// Each GPU's share of the layers, as 3,1 [default: by the free memory of the named GPUs, or else each is filled in turn]
    #[arg(long, value_name = "N,..", value_delimiter = ',', action = Set)]
    tensor_split: Option<Vec<f64>>,
    /// none keeps the model on one GPU, and layer lets it take several
    #[arg(long, value_name = "MODE", value_parser = ["none", "layer"], default_value = "layer")]
    split_mode: String,
    /// The GPU that -sm none takes, counted from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    main_gpu: u8,
    /// The MiB to leave free on each GPU; of several, the largest counts [default: 256, or 1024 beside a display]
    #[arg(long, value_name = "N,..", value_delimiter = ',', action = Set)]
    fit_target: Vec<u32>,
    /// The default context is at least this long [default: 8192, or 32768 for serve]
    #[arg(long, value_name = "N")]
    fit_ctx: Option<usize>,
    /// Never stream weights from host memory through the GPU, which holds them there twice
    #[arg(long)]
    no_op_offload: bool,
}

/// The value of `-ngl`. None leaves the number of layers to the memory plan.
#[derive(Clone, Copy)]
struct Layers(Option<usize>);

impl PlacementFlags {
    pub fn apply(&self, options: Options, model: &Model) -> gruffle::Result<Options> {
        let mut options = options.cpu_experts(self.cpu_experts(model)?).streaming(!self.no_op_offload);
        if let Some(&mebibytes) = self.fit_target.iter().max() {
            options = unstable::with_gpu_margin(options, (mebibytes as usize) << 20);
        }
        options = unstable::with_least_context(options, self.fit_ctx.unwrap_or(0));
        if let Some(bytes) = self.gpu_memory {
            options = options.gpu_memory(bytes);
        }
        if let Some(bytes) = self.expert_cache.or(self.moe_cache_mib.map(|it| (it as usize) << 20)) {
            options = options.expert_cache(bytes);
        }
        if let Layers(Some(layers)) = self.gpu_layers {
            options = options.gpu_layers(layers);
        }
        match self.split_mode.as_str() {
            "none" if self.tensor_split.is_some() => info!("note: -ts changes nothing beside -sm none"),
            "layer" if self.main_gpu > 0 => info!("note: -mg changes nothing without -sm none"),
            _ => {}
        }
        if let Some(shares) = self.shares() {
            options = options.tensor_split(shares);
        }
        Ok(options)
    }

    fn cpu_experts(&self, model: &Model) -> gruffle::Result<usize> {
        let matched = tensor_rules::expert_layers(&self.override_tensor, unstable::tensors(model))?;
        match matched {
            _ if self.override_tensor.is_empty() => {}
            0 => info!("note: -ot sends no experts to the host, so it changes nothing"),
            layers => info!("-ot counts as --n-cpu-moe {layers}"),
        }
        Ok(matched.max(if self.cpu_moe { usize::MAX } else { self.n_cpu_moe.unwrap_or(0) }))
    }

    fn shares(&self) -> Option<Vec<f64>> {
        match self.split_mode.as_str() {
            "none" => Some((0..=self.main_gpu).map(|gpu| f64::from(gpu == self.main_gpu)).collect()),
            // Shares of 0 are llama.cpp's default.
            _ => self.tensor_split.clone().filter(|shares| shares.iter().any(|&share| share != 0.0)),
        }
    }
}

fn parse_layers(text: &str) -> Result<Layers> {
    Ok(Layers(match text {
        "auto" | "-1" => None,
        "all" | "-2" => Some(usize::MAX),
        _ => Some(text.parse().ok().context("it must be a number, auto or all")?),
    }))
}

/// Parses a size such as `8G`. GPUs are sold in powers of 1,024, whether or not the unit says so.
fn parse_bytes(text: &str) -> Result<usize> {
    ensure!(text == "0" || text.ends_with(char::is_alphabetic), "a size needs a unit, as in 8G or 7500M");
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    bytes.ok().and_then(|bytes| bytes.try_into().ok()).context("it must be a size such as 8G or 7500M")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_in_powers_of_1024_however_they_are_spelled() {
        for text in ["8G", "8g", "8GB", "8 GiB", "8192M", "8.0G"] {
            assert_eq!(parse_bytes(text).unwrap(), 8 << 30, "{text}");
        }
    }
}
