//! The crate as its users see it: through files.

mod damage;
mod properties;
mod raw;
mod reading;
mod shards;
mod writing;

use std::fmt::Debug;

use gruffle_gguf::{Gguf, Metadata, Result, Tensor, TensorType};

fn open(bytes: &[u8]) -> Result<Gguf> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Gguf::open(&file)
}

fn written(metadata: &Metadata, tensors: &[Tensor]) -> Vec<u8> {
    let mut bytes = Vec::new();
    gruffle_gguf::write(&mut bytes, metadata, tensors).unwrap();
    bytes
}

/// A tensor whose bytes are never zero, and differ from their neighbours.
fn tensor(name: &str, shape: &[usize], kind: TensorType) -> Tensor {
    let data: Vec<u8> = (1..=251).cycle().skip(name.len()).take(kind.bytes(shape).unwrap()).collect();
    Tensor::new(name, shape, kind, data)
}

/// What makes two lists of tensors equal.
fn contents(tensors: &[Tensor]) -> Vec<(&str, &[usize], TensorType, &[u8])> {
    tensors.iter().map(|tensor| (&*tensor.name, &*tensor.shape, tensor.kind, &*tensor.data)).collect()
}

#[track_caller]
fn assert_fails<T: Debug, E: std::error::Error>(result: std::result::Result<T, E>, cause: &str) {
    let error = result.expect_err(cause).to_string();
    assert!(error.contains(cause) && !error.contains('\n'), "expected {cause:?} in: {error}");
}
