//! The flags that override the memory plan.

use anyhow::{Context, Result, ensure};
use clap::ArgAction::Set;
use gruffle::Options;

#[derive(clap::Args)]
#[command(next_help_heading = "Placement")]
pub struct PlacementFlags {
    /// The most to take on each GPU, as 8G or 7500M [default: nearly all that is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    gpu_memory: Option<usize>,
    /// Layers whose weights are on the GPUs: auto is as many as fit, and 0 the CPU alone
    #[arg(long, alias = "n-gpu-layers", value_name = "N|auto|all", value_parser = parse_layers, default_value = "auto")]
    gpu_layers: Layers,
    /// Keep all experts in host memory
    #[arg(long, overrides_with = "n_cpu_moe")]
    cpu_moe: bool,
    /// Keep the experts of the first N layers in host memory
    #[arg(long, value_name = "N")]
    n_cpu_moe: Option<usize>,
    /// Each GPU's share of the layers, as 3,1
    #[arg(long, value_name = "N,..", value_delimiter = ',', action = Set)]
    tensor_split: Option<Vec<f64>>,
    /// Never stream weights from host memory through the GPU, which holds them there twice
    #[arg(long)]
    no_op_offload: bool,
}

/// The value of `-ngl`. None leaves the number of layers to the memory plan.
#[derive(Clone, Copy)]
struct Layers(Option<usize>);

impl PlacementFlags {
    pub fn apply(&self, options: Options) -> Options {
        let experts = if self.cpu_moe { usize::MAX } else { self.n_cpu_moe.unwrap_or(0) };
        let mut options = options.cpu_experts(experts).streaming(!self.no_op_offload);
        if let Some(bytes) = self.gpu_memory {
            options = options.gpu_memory(bytes);
        }
        if let Layers(Some(layers)) = self.gpu_layers {
            options = options.gpu_layers(layers);
        }
        if let Some(shares) = self.tensor_split.clone() {
            options = options.tensor_split(shares);
        }
        options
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
    ensure!(text.ends_with(char::is_alphabetic), "a size needs a unit, as in 8G or 7500M");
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
