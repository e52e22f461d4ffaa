//! Models from Hugging Face, kept in the cache that its own tools use.
//!
//! ```no_run
//! let path = gruffle::hub::Hub::from_env()?.gguf("HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M")?;
//! # Ok::<(), gruffle::Error>(())
//! ```

mod checkpoint;
mod choice;
mod client;
mod converted;
mod download;
mod names;
mod settings;
mod side_files;
mod source;
mod store;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;

use choice::Miss;
use client::{ATTEMPTS, Client};
use converted::Conversions;
use names::Repo;
use settings::Settings;
use source::Source;
use store::Store;

use crate::convert::Mix;
use crate::{Error, Result};

const DEFAULT_CONVERSION: &str = "Q8_0";

/// What is being done to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// It is being downloaded.
    Download,
    /// It is being made from safetensors files.
    Convert,
}

/// How far the work on one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// What is being done.
    pub stage: Stage,
    /// The file's name.
    pub file: &'a str,
    /// Bytes so far. A resumed download starts above zero, and one that starts again falls back to it.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

/// Fetches models. Any number of threads and processes may do so at once.
pub struct Hub {
    settings: Settings,
    own_cache: Option<PathBuf>,
    on_progress: Box<dyn Fn(Progress) + Send + Sync>,
}

impl Hub {
    /// A hub set up by `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT` and the `HF_HUB_*` variables.
    pub fn from_env() -> Result<Self> {
        Ok(Self::new(Settings::from_env()?, gruffle_core::cache_dir()))
    }

    fn new(settings: Settings, own_cache: Option<PathBuf>) -> Self {
        Self { settings, own_cache, on_progress: Box::new(|_| {}) }
    }

    /// With `true`, uses the caches alone. `false` leaves that to `HF_HUB_OFFLINE`.
    #[must_use]
    pub fn offline(mut self, offline: bool) -> Self {
        self.settings.offline |= offline;
        self
    }

    /// Calls `report` as downloads and conversions advance. Files that are cached are not reported.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.on_progress = Box::new(report);
        self
    }

    /// The path of the GGUF file, or its first shard, for `owner/name` or `owner/name:TYPE`.
    ///
    /// A GGUF repository gives its file of that type or of that name. With no type it gives its Q4_K_M, or else its
    /// Q8_0, or else its only model. A safetensors repository is converted to that type (Q8_0 by default), once.
    pub fn gguf(&self, model: &str) -> Result<PathBuf> {
        let (repo, wanted) = Repo::parse_with_type(model)?;
        let conversions = Conversions { hub: self, repo: &repo };
        let mix = || wanted.unwrap_or(DEFAULT_CONVERSION).parse::<Mix>();
        let take = |source: &Source| {
            let files = &source.listing.files;
            match choice::choose(files, repo.name(), wanted) {
                Ok(shards) => Ok(source.fetch(&shards)?.join(shards[0])),
                Err(Miss::NoGguf | Miss::Lacks(_)) if checkpoint::is_in(files) => {
                    conversions.get(source, mix()?)
                }
                Err(Miss::NoGguf) if source.client.is_none() => {
                    Err(Error::Invalid(format!("{repo} has no weights")))
                }
                Err(Miss::NoGguf) => Err(Error::Invalid(format!(
                    "{repo} holds no model that gruffle reads: neither GGUF files nor safetensors with a config.json"
                ))),
                Err(Miss::Lacks(why) | Miss::Unusable(why)) => Err(Error::Invalid(format!("{repo} {why}"))),
            }
        };
        self.resolve(&repo, take, || conversions.latest(mix().ok()?))
    }

    /// The folder that holds the safetensors files, configuration and tokenizer of `owner/name`.
    ///
    /// A model that gruffle cannot convert is refused before its weights are downloaded.
    pub fn safetensors(&self, repo: &str) -> Result<PathBuf> {
        self.resolve(&Repo::parse(repo)?, checkpoint::fetch, || None)
    }

    /// Lets `take` work on the hub's current files, or failing those on each cached commit.
    fn resolve(
        &self,
        repo: &Repo,
        take: impl Fn(&Source) -> Result<PathBuf>,
        last_resort: impl FnOnce() -> Option<PathBuf>,
    ) -> Result<PathBuf> {
        let store = Store::new(&self.settings.cache, repo);
        let cached = store.listings();
        let mut trouble = None;
        if !self.settings.offline {
            let client = Client::new(&self.settings, repo);
            // Whoever has a copy should not sit through retries.
            let listing = client.listing(if cached.is_empty() { ATTEMPTS } else { 1 });
            let outcome = listing
                .map_err(|failure| Error::Download(format!("cannot get {repo}: {}", failure.into_cause())))
                .and_then(|listing| {
                    let source = Source { hub: self, repo, store: &store, client: Some(&client), listing };
                    take(&source).inspect(|_| store.set_main(&source.listing.commit))
                });
            match outcome {
                Err(Error::Download(why)) => trouble = Some(why),
                outcome => return outcome,
            }
        }

        let mut first_error = None;
        let mut outcomes = cached
            .into_iter()
            .map(|listing| take(&Source { hub: self, repo, store: &store, client: None, listing }));
        let copy =
            outcomes.find_map(|outcome| outcome.map_err(|error| _ = first_error.get_or_insert(error)).ok());
        match (copy.or_else(last_resort), trouble) {
            (Some(path), trouble) => {
                if let Some(why) = trouble {
                    let name = path.file_name().unwrap_or_default().display();
                    tracing::warn!("{why}; using the cached copy, {name}");
                }
                Ok(path)
            }
            (None, Some(why)) => Err(Error::Download(why)),
            (None, None) => Err(Error::Download(match first_error {
                Some(error) => {
                    format!("offline, and as cached, {error}; go online to download what is missing")
                }
                None => format!("offline, and {repo} is not in {}", self.settings.cache.display()),
            })),
        }
    }
}

/// Leaves out the token.
impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { endpoint, cache, offline, .. } = &self.settings;
        (f.debug_struct("Hub").field("endpoint", endpoint).field("cache", cache).field("offline", offline))
            .finish_non_exhaustive()
    }
}
