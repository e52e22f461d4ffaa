//! A model, joined from its shards.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::error::{Fault, Result};
use crate::metadata::Metadata;
use crate::shard::Shard;
use crate::tensor::Tensor;

const SPLIT_INDEX: &str = "split.no";
const SPLIT_COUNT: &str = "split.count";
const SPLIT_TENSORS: &str = "split.tensors.count";

/// An open GGUF model. Its tensors share the file's memory map, and keep it alive when they are cloned.
#[derive(Clone, Debug)]
pub struct Gguf {
    version: u32,
    paths: Vec<PathBuf>,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    positions: HashMap<String, usize>,
}

impl Gguf {
    /// Opens a file, or a set of shards by its first. A file without tensors, such as a vocabulary, is fine.
    ///
    /// The files are mapped, so a tensor's data follows any later write to its file. Copy what you need, and then
    /// call [`check_unchanged`](crate::check_unchanged). On Unix this installs a handler for SIGBUS, so that the
    /// tensors of a truncated file read as zeros.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let Shard { version, metadata, tensors } = Shard::open(path)?;
        let mut model = Self { version, paths: vec![], metadata, tensors: vec![], positions: HashMap::new() };
        model.add(path, tensors)?;
        let split = Split::read(&model.metadata)?;
        if split.count > 1 {
            model.add_later_shards(path, split)?;
        }
        for key in [SPLIT_INDEX, SPLIT_COUNT, SPLIT_TENSORS] {
            model.metadata.remove(key);
        }
        Ok(model)
    }

    /// The version of the format: 2 or 3.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The path of each shard.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// The first shard's keys, less the `split.*` keys that describe the sharding.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The tensors of all shards, in the order of their indexes.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Finds a tensor by its name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.positions.get(name).map(|&position| &self.tensors[position])
    }

    fn add(&mut self, path: &Path, tensors: Vec<Tensor>) -> Result<()> {
        self.paths.push(path.to_owned());
        for tensor in tensors {
            if self.positions.insert(tensor.name.clone(), self.tensors.len()).is_some() {
                return Err(
                    Fault::Damaged(format!("tensor {} is in an earlier shard too", tensor.name)).at(path)
                );
            }
            self.tensors.push(tensor);
        }
        Ok(())
    }

    fn add_later_shards(&mut self, first: &Path, split: Split) -> Result<()> {
        let count = split.count;
        if split.index != 0 {
            let number = u32::from(split.index) + 1;
            let wanted = split.suffix(0);
            let what =
                format!("shard {number} of {count}: name the first shard, which ends in {wanted}.gguf");
            return Err(Fault::Mistaken(what).at(first));
        }
        for index in 1..count {
            let path = split.sibling(first, index)?;
            let number = index + 1;
            if let Ok(false) = path.try_exists() {
                return Err(Fault::Mistaken(format!("missing: it is shard {number} of {count}")).at(&path));
            }
            let shard = Shard::open(&path)?;
            if Split::read(&shard.metadata)? != (Split { index, ..split }) {
                return Err(Fault::Mistaken(format!("not shard {number} of {count} of this model")).at(&path));
            }
            self.add(&path, shard.tensors)?;
        }
        match (split.tensors, self.tensors.len()) {
            (Some(listed), found) if listed != found => {
                Err(Fault::Damaged(format!("its shards hold {found} tensors instead of {listed}")).at(first))
            }
            _ => Ok(()),
        }
    }
}

/// A shard's `split.*` keys: its index, the number of shards, and the tensors in all of them.
#[derive(Clone, Copy, PartialEq)]
struct Split {
    index: u16,
    count: u16,
    tensors: Option<usize>,
}

impl Split {
    fn read(metadata: &Metadata) -> Result<Self> {
        Ok(Self {
            index: metadata.get(SPLIT_INDEX)?.unwrap_or(0),
            count: metadata.get(SPLIT_COUNT)?.unwrap_or(1),
            tensors: metadata.get(SPLIT_TENSORS)?,
        })
    }

    fn suffix(self, index: u16) -> String {
        format!("-{:05}-of-{:05}", index + 1, self.count)
    }

    /// The path of another shard. Links are not followed, since in a download cache only they have the shards' names.
    fn sibling(self, first: &Path, index: u16) -> Result<PathBuf> {
        let suffix = self.suffix(0);
        match first.file_name().and_then(|name| name.to_str()?.rsplit_once(&suffix)) {
            Some((stem, extension)) => {
                Ok(first.with_file_name([stem, &self.suffix(index), extension].concat()))
            }
            None => {
                let what =
                    format!("the first of {} shards, so its name must end in {suffix}.gguf", self.count);
                Err(Fault::Mistaken(what).at(first))
            }
        }
    }
}
