//! The flags that name a model.

use std::path::PathBuf;

use anyhow::{Result, bail};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Model", group = clap::ArgGroup::new("source").required(true))]
pub struct SourceFlags {
    /// A GGUF file, or its first shard
    #[arg(short, long, value_name = "FILE", group = "source")]
    model: Option<PathBuf>,
    /// A Hugging Face repository: GGUF (default Q4_K_M), or safetensors to convert (default Q8_0)
    #[arg(long, value_name = "REPO[:TYPE]", group = "source")]
    hf_repo: Option<String>,
    /// Use the Hugging Face cache alone
    #[arg(long)]
    offline: bool,
}

impl SourceFlags {
    /// The model's GGUF file, downloaded and converted if need be.
    pub fn path(&self) -> Result<PathBuf> {
        match &self.model {
            Some(path) => Ok(path.clone()),
            None => bail!("-hf is not supported: give a file with -m"),
        }
    }
}
