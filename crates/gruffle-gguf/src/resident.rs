//! Taking a mapped file's pages out of the process, once their contents have been copied.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;
use memmap2::Mmap;

/// The maps of this process. A tensor's bytes do not tell whether they lie in one.
static MAPS: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());

fn maps() -> MutexGuard<'static, Vec<Weak<Mmap>>> {
    MAPS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The bytes of a file's map, which [`release_pages`] then knows.
pub(crate) fn register(map: Mmap) -> Bytes {
    let (map, mut maps) = (Arc::new(map), maps());
    maps.retain(|map| map.strong_count() > 0);
    maps.push(Arc::downgrade(&map));
    Bytes::from_owner(Shared(map))
}

/// Stops counting these bytes as the process's memory, if they are part of a mapped file. They can still be
/// read, from the system's cache or the disk.
pub fn release_pages(bytes: &[u8]) {
    let found =
        maps().iter().filter_map(Weak::upgrade).find(|map| map.as_ptr_range().contains(&bytes.as_ptr()));
    if let Some(map) = found {
        release(&map, bytes.as_ptr().addr() - map.as_ptr().addr(), bytes.len());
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
        let (folder, contents) = (tempfile::tempdir().unwrap(), vec![7; 1 << 20]);
        let path = folder.path().join("released.bin");
        fs::write(&path, &contents).unwrap();
        let mapped = crate::map_file(&path).unwrap();
        assert!(mapped == contents);
        assert_eq!(resident_kib("released.bin"), 1024);

        release_pages(&mapped[1 << 18..]);
        release_pages(&contents);
        assert_eq!(resident_kib("released.bin"), 256);
        assert!(mapped == contents && contents.iter().all(|&byte| byte == 7));
    }
}
