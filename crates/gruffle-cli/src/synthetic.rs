//! `gruffle synthetic`: the model of `bench --synthetic` as a file, which other engines load too.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gruffle::unstable::AtomicFile;

#[derive(clap::Args)]
pub struct Args {
    /// A shape such as llama3-8b, mamba2-2.7b or tiny, and a type such as q4_k_m
    #[arg(value_name = "SHAPE:TYPE")]
    name: String,
    /// The GGUF file to write
    #[arg(value_name = "OUT.gguf")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
}

pub fn run(Args { name, output, overwrite }: Args) -> Result<()> {
    ensure!(overwrite || !output.is_file(), "{} exists: add --overwrite to replace it", output.display());
    let output = AtomicFile::create(&output, overwrite)?;
    let model = gruffle::unstable::synthetic_model(&name)?;
    gruffle_gguf::write(output.file(), model.metadata(), gruffle::unstable::tensors(&model))
        .map_err(|cause| output.error(cause))?;
    Ok(output.publish()?)
}
