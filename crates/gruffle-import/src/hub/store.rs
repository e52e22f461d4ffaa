//! One repository in Hugging Face's cache, laid out as `huggingface_hub` does it:
//!
//! ```text
//! models--owner--name/blobs/HASH             the bytes, or HASH.incomplete while they arrive
//! models--owner--name/snapshots/COMMIT/FILE  a link to a blob
//! models--owner--name/refs/main              the commit that was fetched last
//! .locks/models--owner--name/HASH.lock       held by whoever writes that blob
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::client::{ATTEMPTS, Client, Failure};
use super::download::Download;
use super::names::{Listing, Repo};

pub struct Store {
    folder: PathBuf,
    locks: PathBuf,
}

impl Store {
    pub fn new(cache: &Path, repo: &Repo) -> Self {
        Self { folder: cache.join(repo.folder()), locks: cache.join(".locks").join(repo.folder()) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The cached commits of the main branch: its last known one, then earlier ones, the latest fetched first.
    pub fn listings(&self) -> Vec<Listing> {
        let refs = self.folder.join("refs");
        let commit_of = |name: &str| Some(fs::read_to_string(refs.join(name)).ok()?.trim().to_owned());
        let main = commit_of("main");
        let tips: Vec<_> = files_below(&refs).iter().filter_map(|name| commit_of(name)).collect();

        let unnamed = newest_first(&self.folder.join("snapshots"))
            .into_iter()
            .filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()))
            .filter(|commit| !tips.contains(commit));
        (main.into_iter().chain(unnamed))
            .filter_map(|commit| Listing::new(commit, []))
            .filter_map(|Listing { commit, .. }| {
                Listing::new(commit.clone(), files_below(&self.snapshot(&commit)))
            })
            .collect()
    }

    /// Makes sure that a file is whole in the commit's snapshot. `report` is told the bytes so far and in all.
    pub fn fetch(
        &self,
        client: &Client,
        commit: &str,
        name: &str,
        report: &dyn Fn(u64, u64),
    ) -> Result<(), Failure> {
        let pointer = self.snapshot(commit).join(name);
        // A copy of the cache or a full disk may have cut a file short, which only the hub's size shows. Whoever has
        // a copy should not sit through retries, or fail for want of that size.
        let is_cached = pointer.is_file();
        let content = match client.content(commit, name, if is_cached { 1 } else { ATTEMPTS }) {
            Err(_) if is_cached => return Ok(()),
            content => content?,
        };
        let is_whole =
            |path: &Path| path.metadata().is_ok_and(|file| file.is_file() && file.len() >= content.size);
        if is_whole(&pointer) {
            return Ok(());
        }
        let unwritable =
            |error| Failure::Permanent(format!("cannot write to {}: {error}", self.folder.display()));
        let waiting = || tracing::info!("waiting for another process that is downloading {name}");
        let _lock = gruffle_core::lock_file(&self.locks.join(format!("{}.lock", content.hash)), waiting)
            .map_err(unwritable)?;
        if is_whole(&pointer) {
            return Ok(());
        }
        if is_cached {
            tracing::warn!("the cached {name} is cut short, and is downloaded again");
        }

        let blobs = self.folder.join("blobs");
        let blob = blobs.join(&content.hash);
        if !blob.metadata().is_ok_and(|blob| blob.len() == content.size) {
            let partial = blob.with_extension("incomplete");
            fs::create_dir_all(&blobs).map_err(unwritable)?;
            if !partial.exists() {
                // The download resumes from a blob that was cut short, if there is one.
                let _ = fs::rename(&blob, &partial);
            }
            let report = &|done| report(done, content.size);
            Download { client, commit, name, content: &content, report }.complete(&partial)?;
            fs::rename(&partial, &blob).map_err(unwritable)?;
        }
        let relative =
            Path::new(&"../".repeat(name.matches('/').count() + 2)).join("blobs").join(&content.hash);
        if is_whole(&pointer) {
            return Ok(());
        }
        link(&blob, &relative, &pointer).map_err(unwritable)
    }

    /// Records the main branch's commit, for use without a network. A read-only cache serves well without.
    pub fn set_main(&self, commit: &str) {
        let refs = self.folder.join("refs");
        let main = refs.join("main");
        if !self.snapshot(commit).is_dir() || fs::read_to_string(&main).is_ok_and(|known| known == commit) {
            return;
        }
        let write = || -> io::Result<File> {
            fs::create_dir_all(&refs)?;
            let mut file = tempfile::Builder::new().make_in(&self.folder, |path| File::create_new(path))?;
            file.write_all(commit.as_bytes())?;
            Ok(file.persist(&main)?)
        };
        if let Err(error) = write() {
            tracing::debug!("cannot write {}: {error}", main.display());
        }
    }
}

/// Makes `pointer` a symbolic link to the blob. Where the file system has no such links, it moves the blob there.
fn link(blob: &Path, relative: &Path, pointer: &Path) -> io::Result<()> {
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;

    pointer.parent().map_or(Ok(()), fs::create_dir_all)?;
    if pointer.symlink_metadata().is_ok() {
        fs::remove_file(pointer)?;
    }
    symlink(relative, pointer).or_else(|_| fs::rename(blob, pointer))
}

/// A folder's entries, the latest changed first.
pub fn newest_first(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort_by_cached_key(|path| std::cmp::Reverse(path.metadata().and_then(|m| m.modified()).ok()));
    paths
}

/// The names of the files in a tree, with `/` between their parts. Links to nothing are left out.
fn files_below(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            names.extend(files_below(&entry.path()).iter().map(|below| format!("{name}/{below}")));
        } else if entry.path().is_file() {
            names.push(name);
        }
    }
    names
}
