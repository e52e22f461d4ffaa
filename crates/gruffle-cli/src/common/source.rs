//! The flags that name a model.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use gruffle::hub::{Hub, Progress, Stage};
use indicatif::ProgressBar;

use super::log::byte_bar;
use super::terminal;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Model", group = clap::ArgGroup::new("source").required(true))]
pub struct SourceFlags {
    /// A GGUF file, or its first shard
    #[arg(short, long, value_name = "FILE", group = "source")]
    model: Option<PathBuf>,
    /// A Hugging Face repository: GGUF (default Q4_K_M, or else Q8_0), or safetensors to convert (default Q8_0)
    #[arg(long, value_name = "REPO[:TYPE]", group = "source")]
    hf_repo: Option<String>,
    /// The file to take from that repository, in place of its type
    #[arg(long, value_name = "FILE", requires = "hf_repo", conflicts_with = "model")]
    hf_file: Option<String>,
    /// Use the Hugging Face cache alone
    #[arg(long)]
    offline: bool,
}

impl SourceFlags {
    /// The name of the repository, or else of the file.
    pub fn name(&self) -> String {
        let file = self.model.as_deref().and_then(|path| path.file_name()).unwrap_or_default();
        self.hf_repo.clone().unwrap_or(file.to_string_lossy().into())
    }

    /// The model's GGUF file, downloaded and converted if need be.
    pub fn path(&self) -> Result<PathBuf> {
        match (&self.hf_repo, &self.hf_file) {
            (Some(repo), Some(file)) => {
                let repo = repo.split_once(':').map_or(repo.as_str(), |(repo, _)| repo);
                self.fetch(&format!("{repo}:{file}"))
            }
            (Some(repo), None) => self.fetch(repo),
            (None, _) => self.model.clone().context("name a model with -m or -hf"),
        }
    }

    /// A repository's GGUF file, from the cache alone if these flags say so.
    pub fn fetch(&self, repo: &str) -> Result<PathBuf> {
        Ok(hub(self.offline)?.gguf(repo)?)
    }
}

/// A Hugging Face client that shows a progress bar for each file that is downloaded or converted.
pub fn hub(offline: bool) -> Result<Hub> {
    let shown = Mutex::new(None);
    let draw =
        move |progress: Progress| draw(&mut shown.lock().unwrap_or_else(PoisonError::into_inner), progress);
    Ok(Hub::from_env()?.offline(offline).on_progress(draw))
}

fn draw(shown: &mut Option<ProgressBar>, progress: Progress) {
    let verb = if progress.stage == Stage::Convert { "converting" } else { "downloading" };
    let label = format!("{verb} {}", terminal::one_line(progress.file));
    shown.take_if(|bar| bar.message() != label);
    let bar = shown.get_or_insert_with(|| {
        // What an earlier run downloaded must not count towards the speed.
        let bar = byte_bar(&label, progress.total).with_position(progress.done);
        bar.reset_eta();
        bar
    });
    bar.set_position(progress.done);
    shown.take_if(|_| progress.done >= progress.total);
}
