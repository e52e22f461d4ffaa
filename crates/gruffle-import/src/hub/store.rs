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
use std::iter;
use std::path::{Path, PathBuf};

use super::client::{ATTEMPTS, Client, Failure};
use super::download::Download;
use super::folders::{files_below, names_in, newest_first};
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
        let lock = gruffle_core::lock_file(&self.lock(&content.hash), waiting).map_err(unwritable)?;
        if is_whole(&pointer) {
            return Ok(());
        }
        if is_cached {
            tracing::warn!("the cached {name} is cut short, and is downloaded again");
        }

        let blobs = self.folder.join("blobs");
        let blob = blobs.join(&content.hash);
        let is_new = !blob.metadata().is_ok_and(|blob| blob.len() == content.size);
        if is_new {
            fs::create_dir_all(&blobs).map_err(unwritable)?;
            let own = || {
                tempfile::Builder::new().suffix(".incomplete").make_in(&blobs, |path| File::create_new(path))
            };
            // Without a lock, another process may be writing the usual file.
            let own = lock.is_none().then(own).transpose().map_err(unwritable)?;
            let partial = own.as_ref().map_or(blob.with_extension("incomplete"), |file| file.path().into());
            if !partial.exists() {
                // The download resumes from a blob that was cut short, if there is one.
                let _ = fs::rename(&blob, &partial);
            }
            let report = &|done| report(done, content.size);
            Download { client, commit, name, content: &content, report }.complete(&partial)?;
            fs::rename(&partial, &blob).map_err(unwritable)?;
        }
        if is_whole(&pointer) {
            return Ok(());
        }
        // Windows cannot follow a link whose target has forward slashes.
        let up = iter::repeat_n("..", name.matches('/').count() + 2);
        let target = PathBuf::from_iter(up.chain(["blobs", &content.hash]));
        link(&blob, is_new, client.settings.symlinks.then_some(&target), &pointer).map_err(unwritable)
    }

    /// The file that is locked while a blob is written.
    fn lock(&self, hash: &str) -> PathBuf {
        self.locks.join(format!("{hash}.lock"))
    }

    /// Each blob that has not arrived whole, with its lock.
    pub fn partial_blobs(&self) -> Vec<(PathBuf, PathBuf)> {
        let blobs = self.folder.join("blobs");
        let with_lock =
            |name: String| Some((blobs.join(&name), self.lock(name.strip_suffix(".incomplete")?)));
        names_in(&blobs).into_iter().filter_map(with_lock).collect()
    }

    /// The files of every snapshot of every branch, each with the blob that it links to, if that is one of this store.
    pub fn pointers(&self) -> Vec<(PathBuf, Option<PathBuf>)> {
        let (snapshots, blobs) = (self.folder.join("snapshots"), self.folder.join("blobs"));
        let blob_of = |pointer: &Path| {
            let target = pointer.parent()?.join(pointer.read_link().ok()?);
            let is_own = target.parent()?.canonicalize().ok()? == blobs.canonicalize().ok()?;
            Some(blobs.join(target.file_name()?)).filter(|_| is_own)
        };
        let paths = files_below(&snapshots).into_iter().map(|name| snapshots.join(name));
        paths.map(|pointer| (pointer.clone(), blob_of(&pointer))).collect()
    }

    /// Removes the repository's folder if it holds no more files of any commit.
    pub fn remove_if_empty(&self) {
        if self.pointers().is_empty() && names_in(&self.folder.join("blobs")).is_empty() {
            let _ = fs::remove_dir_all(&self.folder);
        }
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

/// Makes `pointer` a symbolic link to `target`, which names the blob. Without such links, a new blob moves there.
fn link(blob: &Path, is_new: bool, target: Option<&Path>, pointer: &Path) -> io::Result<()> {
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;

    pointer.parent().map_or(Ok(()), fs::create_dir_all)?;
    let clear = || if pointer.symlink_metadata().is_ok() { fs::remove_file(pointer) } else { Ok(()) };
    clear()?;
    // Wine reports a link as made, and makes none.
    if target.is_some_and(|target| symlink(target, pointer).is_ok() && pointer.exists()) {
        return Ok(());
    }
    clear()?;
    // Other snapshots may link to an older blob.
    if !is_new && fs::hard_link(blob, pointer).is_ok() { Ok(()) } else { fs::rename(blob, pointer) }
}
