//! Compiled kernels on disk.
//!
//! An entry is named by its key and holds a SHA-256 of key and image, then the image. It appears by rename, so
//! processes need no lock; it is not synced, since the checksum catches what a crash leaves.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Once;

use sha2::digest::Output;
use sha2::{Digest, Sha256};

use super::toolchain::Unit;

/// The folder's name has the version of the entries' format.
const FOLDER: &str = "kernels-v1";

/// A hash of all that decides an image.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Key(Output<Sha256>);

impl Key {
    pub fn new(compiler: &str, options: &[String], unit: &Unit) -> Self {
        let mut hash = Sha256::new();
        hash.update((options.len() as u64).to_le_bytes());
        let fields = [compiler, unit.arch, unit.name, unit.source]
            .into_iter()
            .chain(options.iter().map(String::as_str))
            .chain(unit.headers.iter().flat_map(|&(name, text)| [name, text]));
        for field in fields {
            hash.update((field.len() as u64).to_le_bytes());
            hash.update(field);
        }
        Self(hash.finalize())
    }

    fn checksum(&self, image: &[u8]) -> Output<Sha256> {
        Sha256::new().chain_update(self.0).chain_update(image).finalize()
    }

    fn file_name(&self) -> String {
        format!("{:x}", self.0)
    }
}

pub struct Cache {
    folder: Option<PathBuf>,
    warning: Once,
}

impl Cache {
    pub fn new(root: Option<PathBuf>) -> Self {
        Self { folder: root.map(|root| root.join(FOLDER)), warning: Once::new() }
    }

    /// The image, unless it is missing or damaged.
    pub fn get(&self, key: &Key) -> Option<Vec<u8>> {
        let entry = fs::read(self.folder.as_ref()?.join(key.file_name())).ok()?;
        let (checksum, image) = entry.split_at_checked(Sha256::output_size())?;
        (*checksum == key.checksum(image)[..]).then(|| image.to_vec())
    }

    /// Stores the image if it can: failing costs only time.
    pub fn put(&self, key: &Key, image: &[u8]) {
        if let Err(error) = self.write(key, image) {
            self.warning.call_once(|| {
                tracing::warn!(
                    "cannot store compiled kernels ({error}), so every start will compile them; set GRUFFLE_CACHE \
                     to a writable folder"
                );
            });
        }
    }

    fn write(&self, key: &Key, image: &[u8]) -> io::Result<()> {
        let folder = self.folder.as_ref().ok_or_else(|| io::Error::other("there is no home folder"))?;
        let publish = || {
            fs::create_dir_all(folder)?;
            // A file of the usual permissions, not a private one: users may share a cache.
            let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
            file.write_all(&key.checksum(image))?;
            file.write_all(image)?;
            file.persist(folder.join(key.file_name()))?;
            Ok(())
        };
        publish().map_err(|error: io::Error| io::Error::other(format!("{}: {error}", folder.display())))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const UNIT: Unit = Unit { name: "a", source: "b", headers: &[("c", "d")], arch: "sm_90a", registers: 32 };

    #[test]
    fn every_input_changes_the_key() {
        let of_unit = |unit| Key::new("12.9.86", &[], &unit);
        let keys = [
            of_unit(UNIT),
            of_unit(Unit { name: "x", ..UNIT }),
            of_unit(Unit { source: "x", ..UNIT }),
            of_unit(Unit { arch: "sm_90", ..UNIT }),
            of_unit(Unit { headers: &[("x", "d")], ..UNIT }),
            of_unit(Unit { headers: &[("c", "x")], ..UNIT }),
            of_unit(Unit { headers: &[("cd", "")], ..UNIT }),
            Key::new("12.9.41", &[], &UNIT),
            Key::new("12.9.86", &["-lineinfo".into()], &UNIT),
            Key::new("12.9.86", &["c".into(), "d".into()], &Unit { headers: &[], ..UNIT }),
        ];
        assert_eq!(keys.iter().collect::<HashSet<_>>().len(), keys.len());
        assert_eq!(keys[0], of_unit(UNIT));
    }

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(Some(root.path().into()));
        let key = Key::new("", &[], &UNIT);
        cache.put(&key, b"image");
        assert_eq!(cache.get(&key).unwrap(), b"image");

        let path = root.path().join(FOLDER).join(key.file_name());
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&whole[..at], &flipped] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(cache.get(&key), None, "damage at byte {at}");
            }
        }
    }
}
