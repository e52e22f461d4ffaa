//! Models in several files.

use std::fs;
use std::path::PathBuf;

use gruffle_gguf::{Gguf, Metadata, Tensor, TensorType};

use crate::{assert_fails, contents, tensor, written};

fn tensors(names: &[&str]) -> Vec<Tensor> {
    names.iter().map(|name| tensor(name, &[4], TensorType::F32)).collect()
}

fn shard(index: u16, names: &[&str]) -> Vec<u8> {
    let mut metadata = Metadata::new();
    metadata.insert("split.no", index);
    metadata.insert("split.count", 3_u16);
    metadata.insert("split.tensors.count", 3_i32);
    metadata.insert("origin", index);
    written(&metadata, &tensors(names))
}

/// Three shards, of which the first holds only metadata.
fn set() -> (tempfile::TempDir, [PathBuf; 3]) {
    let folder = tempfile::tempdir().unwrap();
    let paths = [1, 2, 3].map(|number| folder.path().join(format!("é x-0000{number}-of-00003.gguf")));
    for (path, bytes) in paths.iter().zip([shard(0, &[]), shard(1, &["a", "bb"]), shard(2, &["ccc"])]) {
        fs::write(path, bytes).unwrap();
    }
    (folder, paths)
}

#[test]
fn shards_join_into_one_model() {
    let (_folder, paths) = set();
    let model = Gguf::open(&paths[0]).unwrap();
    assert_eq!(model.paths(), paths);
    assert_eq!(contents(model.tensors()), contents(&tensors(&["a", "bb", "ccc"])));
    assert_eq!(Vec::from_iter(model.metadata().iter()), [("origin", &0_u16.into())]);
}

#[test]
fn a_wrong_shard_is_named() {
    let (_folder, [first, _, last]) = set();
    for (bytes, cause) in [
        (shard(1, &["ccc"]), "00003-of-00003.gguf is not shard 3 of 3"),
        (shard(2, &["a"]), "tensor a is in an earlier shard too"),
        (shard(2, &[]), "hold 2 tensors instead of 3"),
        (shard(2, &["ccc"])[..40].into(), "00003-of-00003.gguf is incomplete"),
    ] {
        fs::write(&last, bytes).unwrap();
        assert_fails(Gguf::open(&first), cause);
    }
    fs::remove_file(last).unwrap();
    assert_fails(Gguf::open(first), "00003-of-00003.gguf is missing");
}

#[test]
fn only_the_first_shard_opens_and_only_under_its_name() {
    let (folder, [first, second, _]) = set();
    assert_fails(Gguf::open(second), "name the first shard, which ends in -00001-of-00003.gguf");
    let renamed = folder.path().join("model.gguf");
    fs::rename(first, &renamed).unwrap();
    assert_fails(Gguf::open(renamed), "its name must end in -00001-of-00003.gguf");
}
