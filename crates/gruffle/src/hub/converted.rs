//! Safetensors repositories as GGUF files, in gruffle's cache:
//! `converted-v1/models--owner--name/TYPE/COMMIT-INPUTS/name-TYPE.gguf`.

use std::fs;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::names::Repo;
use super::source::Source;
use super::store::newest_first;
use super::{Hub, Progress, Stage, checkpoint};
use crate::convert::{Mix, Options, convert};
use crate::{Error, Result};

/// A change to the conversion that old files must not outlive takes another folder.
const FOLDER: &str = "converted-v1";

pub struct Conversions<'a> {
    pub hub: &'a Hub,
    pub repo: &'a Repo,
}

impl Conversions<'_> {
    /// The source's conversion, made now unless it is there.
    pub fn get(&self, source: &Source, mix: Mix) -> Result<PathBuf> {
        let folder = (self.folder(mix)).ok_or_else(|| {
            Error::Invalid("there is no home folder to convert into: set GRUFFLE_CACHE".into())
        })?;
        // Another tool may have cached a commit without, say, its chat template. What is made of that must not
        // stand in for the whole.
        let inputs = format!("{:x}", Sha256::digest(checkpoint::companions(&source.listing.files).join("/")));
        let home = folder.join(format!("{}-{}", source.listing.commit, &inputs[..8]));
        let file = &self.file_name(mix);
        let path = home.join(file);
        if path.is_file() {
            return Ok(path);
        }
        let checkpoint = checkpoint::fetch(source)?;

        let unwritable = |error| {
            Error::Invalid(format!(
                "cannot write to {}: {error}; set GRUFFLE_CACHE to another folder",
                folder.display()
            ))
        };
        let waiting = || tracing::info!("waiting for another process that is converting {}", self.repo);
        let _lock = gruffle_core::lock_file(&folder.join("lock"), waiting).map_err(unwritable)?;
        if path.is_file() {
            return Ok(path);
        }
        // Under the lock, whatever is in here was left by an interrupted run.
        let staging = folder.join("partial");
        let _ = fs::remove_dir_all(&staging);
        fs::create_dir_all(&staging).map_err(unwritable)?;

        tracing::info!("converting {} to {mix}, once, into {}", self.repo, path.display());
        let report =
            |done, total| (self.hub.on_progress)(Progress { stage: Stage::Convert, file, done, total });
        let partial = staging.join("model");
        convert(&checkpoint, &partial, Options::new(mix).name(self.repo.name()), report)?;
        fs::create_dir_all(&home).and_then(|()| fs::rename(&partial, &path)).map_err(unwritable)?;
        let _ = fs::remove_dir(&staging);
        Ok(path)
    }

    /// The last conversion of any commit. It still serves once its source is gone from Hugging Face's cache.
    pub fn latest(&self, mix: Mix) -> Option<PathBuf> {
        let homes = newest_first(&self.folder(mix)?);
        homes.into_iter().map(|home| home.join(self.file_name(mix))).find(|path| path.is_file())
    }

    fn folder(&self, mix: Mix) -> Option<PathBuf> {
        Some(self.hub.own_cache.as_ref()?.join(FOLDER).join(self.repo.folder()).join(mix.to_string()))
    }

    fn file_name(&self, mix: Mix) -> String {
        format!("{}-{mix}.gguf", self.repo.name())
    }
}
