//! A file that appears whole or not at all.
//!
//! It is written as `NAME.XXXXXX.partial` and renamed. The writer holds a lock on it, so a partial file that
//! nobody has locked was left by a killed process, and the next conversion to the same name removes it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::error::{ConvertError, Result};

const SUFFIX: &str = ".partial";
const RANDOM_CHARACTERS: usize = 6;

/// A file that is written under a temporary name, and renamed once it is whole.
pub struct AtomicFile {
    path: PathBuf,
    overwrite: bool,
    partial: NamedTempFile,
}

impl AtomicFile {
    /// Starts the file that will become `path`. Without `overwrite`, it fails if something is there.
    pub fn create(path: &Path, overwrite: bool) -> Result<Self> {
        let failed = |cause| ConvertError::Write { path: path.to_owned(), cause };
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let is_special = path.to_string_lossy().ends_with(std::path::is_separator)
            || fs::metadata(path).is_ok_and(|found| !found.is_file());
        let Some(name) = path.file_name().filter(|_| !is_special) else {
            return Err(failed(io::Error::other("it is a folder or a device, not a file")));
        };
        if !overwrite && path.symlink_metadata().is_ok() {
            return Err(ConvertError::Exists(path.to_owned()));
        }
        let mut prefix = name.to_owned();
        prefix.push(".");
        remove_abandoned(folder, &prefix);
        let mut builder = tempfile::Builder::new();
        builder.prefix(&prefix).rand_bytes(RANDOM_CHARACTERS).suffix(SUFFIX);
        // Opening it ourselves gives it the usual permissions, not a temporary file's private ones.
        let partial = builder.make_in(folder, |path| File::create_new(path)).map_err(failed)?;
        // Where there are no locks, nobody else can take one either, so the file is just as safe.
        let _ = partial.as_file().lock();
        Ok(Self { path: path.to_owned(), overwrite, partial })
    }

    /// The partial file, to write to.
    pub fn file(&self) -> &File {
        self.partial.as_file()
    }

    /// The error for a failed write, which names the final path.
    pub fn error(&self, cause: io::Error) -> ConvertError {
        ConvertError::Write { path: self.path.clone(), cause }
    }

    /// Syncs the file and gives it its final name. A file that is dropped without this is deleted.
    pub fn publish(self) -> Result<()> {
        self.file().sync_all().map_err(|cause| self.error(cause))?;
        let Self { path, overwrite, partial } = self;
        let renamed = if overwrite { partial.persist(&path) } else { partial.persist_noclobber(&path) };
        renamed.map(drop).map_err(|failure| match failure.error.kind() {
            io::ErrorKind::AlreadyExists => ConvertError::Exists(path),
            _ => ConvertError::Write { path, cause: failure.error },
        })
    }
}

/// Removes the partial files that killed processes left. It only tidies up, so failures do not matter.
fn remove_abandoned(folder: &Path, prefix: &OsString) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let rest = name.as_encoded_bytes().strip_prefix(prefix.as_encoded_bytes());
        let random = rest.and_then(|rest| rest.strip_suffix(SUFFIX.as_bytes()));
        // An empty file may be so new that its writer has yet to lock it.
        let abandoned = random.is_some_and(|random| random.len() == RANDOM_CHARACTERS)
            && entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok());
        if abandoned && fs::remove_file(entry.path()).is_ok() {
            tracing::info!("removed {}, which an interrupted conversion left", entry.path().display());
        }
    }
}
