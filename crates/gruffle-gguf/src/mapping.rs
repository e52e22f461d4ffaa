//! The files that this process has mapped, and what happens when another process changes one.
//!
//! A mapped file can be overwritten or truncated at any time. So whoever reads tensors copies what it needs, and
//! then calls [`check_unchanged`] before it trusts the copy. In between, a read past a new end gives zeros.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use bytes::Bytes;
use memmap2::Mmap;

use crate::error::{Fault, Result};

/// Every live mapping, since a tensor's bytes do not tell which one they lie in.
///
/// No thread reads mapped bytes while it holds this lock, so the SIGBUS handler may take it.
static MAPPINGS: Mutex<Vec<Arc<Mapping>>> = Mutex::new(Vec::new());

fn mappings() -> MutexGuard<'static, Vec<Arc<Mapping>>> {
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Mapping {
    map: Mmap,
    path: PathBuf,
    /// The open file, which stays the mapped one even if another is renamed to its path.
    file: File,
    stamp: Stamp,
    /// Whether a read has failed, and was given zeros.
    has_faulted: AtomicBool,
}

/// A file's length and modification time, which every write changes.
type Stamp = (u64, Option<SystemTime>);

fn stamp(file: &File) -> io::Result<Stamp> {
    file.metadata().map(|found| (found.len(), found.modified().ok()))
}

impl Mapping {
    fn contains(&self, address: *const u8) -> bool {
        self.map.as_ptr_range().contains(&address)
    }

    fn check(&self) -> Result<()> {
        if stamp(&self.file).is_ok_and(|now| now != self.stamp) {
            return Err(Fault::Changed.at(&self.path));
        }
        match self.has_faulted.load(Ordering::Relaxed) {
            true => Err(Fault::Unreadable.at(&self.path)),
            false => Ok(()),
        }
    }
}

/// Keeps a mapping in [`MAPPINGS`] for as long as any of its bytes are in use.
struct Registration(Arc<Mapping>);

impl AsRef<[u8]> for Registration {
    fn as_ref(&self) -> &[u8] {
        &self.0.map
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        mappings().retain(|mapping| !Arc::ptr_eq(mapping, &self.0));
    }
}

/// Maps a whole file, read-only.
pub(crate) fn map(path: &Path) -> io::Result<Bytes> {
    #[cfg(unix)]
    crate::sigbus::catch(zero_fill);
    let file = File::open(path)?;
    let stamp = stamp(&file)?;
    // SAFETY: another process can change these bytes, which no program can prevent. They are only ever read, and
    // checked as untrusted, and `check_unchanged` tells whether what was read may be used.
    let map = unsafe { Mmap::map(&file) }?;
    let mapping = Arc::new(Mapping { map, path: path.into(), file, stamp, has_faulted: false.into() });
    mappings().push(Arc::clone(&mapping));
    Ok(Bytes::from_owner(Registration(mapping)))
}

/// Answers a SIGBUS within a mapping by replacing all of it with zeros. Returns whether it did.
#[cfg(unix)]
fn zero_fill(address: *const u8) -> bool {
    let mappings = mappings();
    let Some(mapping) = mappings.iter().find(|mapping| mapping.contains(address)) else { return false };
    mapping.has_faulted.store(true, Ordering::Relaxed);
    let start = mapping.map.as_ptr().cast_mut().cast();
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
    // SAFETY: the range is exactly that of a live mapping, which stays readable and which `Mmap` unmaps later.
    unsafe { libc::mmap(start, mapping.map.len(), libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
}

/// Fails if a file that any of these slices is mapped from has been written to since it was opened.
///
/// Call this after reading tensors and before using what was read. Slices that are not mapped always pass.
pub fn check_unchanged<'a>(slices: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
    let mut unchecked = mappings().clone();
    for slice in slices {
        if let Some(index) = unchecked.iter().position(|mapping| mapping.contains(slice.as_ptr())) {
            unchecked.swap_remove(index).check()?;
        }
    }
    Ok(())
}

/// Drops these bytes from the process's resident memory, if they are part of a mapped file.
///
/// They can still be read, from the page cache or the disk.
pub fn release_pages(bytes: &[u8]) {
    let found = mappings().iter().find(|mapping| mapping.contains(bytes.as_ptr())).cloned();
    if let Some(mapping) = found {
        release(&mapping.map, bytes.as_ptr().addr() - mapping.map.as_ptr().addr(), bytes.len());
    }
}

#[cfg(unix)]
fn release(map: &Mmap, offset: usize, len: usize) {
    // SAFETY: the map is a read-only view of a file, so a page that is dropped comes back with the same bytes.
    // This only saves memory, so a refusal does not matter.
    _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, len) };
}

/// Windows trims a working set by itself.
#[cfg(not(unix))]
fn release(_: &Mmap, _: usize, _: usize) {}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs;

    use super::*;

    fn resident_kib(file_name: &str) -> usize {
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, entry) = maps.split_once(file_name).unwrap();
        entry.split_once("Rss:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    #[test]
    fn a_files_pages_leave_and_no_bytes_change() {
        let folder = tempfile::tempdir().unwrap();
        let contents = vec![7; 1 << 20];
        let path = folder.path().join("released.bin");
        fs::write(&path, &contents).unwrap();
        let mapped = map(&path).unwrap();
        assert!(mapped == contents);
        assert_eq!(resident_kib("released.bin"), 1024);

        release_pages(&mapped[1 << 18..]);
        release_pages(&contents);
        assert_eq!(resident_kib("released.bin"), 256);
        assert!(mapped == contents && contents.iter().all(|&byte| byte == 7));
    }

    #[test]
    fn a_truncated_file_reads_as_zeros_and_is_reported_but_a_replaced_one_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.bin");
        let [replaced, truncated] = [1, 2].map(|byte| {
            fs::write(folder.path().join("new"), vec![byte; 1 << 20]).unwrap();
            fs::rename(folder.path().join("new"), &path).unwrap();
            map(&path).unwrap()
        });
        fs::write(&path, "short").unwrap();
        assert_eq!([replaced[1 << 19], truncated[1 << 19]], [1, 0]);
        check_unchanged([&replaced[9..], b"not mapped"]).unwrap();
        let error = check_unchanged([&replaced[..], &truncated[9..]]).unwrap_err().to_string();
        assert!(error.contains("model.bin was changed while it was being read"), "{error}");
    }
}
