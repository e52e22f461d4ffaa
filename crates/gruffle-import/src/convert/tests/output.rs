//! From GGUF to GGUF, and what a conversion leaves on the disk.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gruffle_core::formats::random_tensor;
use gruffle_gguf::{Gguf, Metadata, Tensor, TensorType};

use super::{assert_fails, widened};
use crate::convert::{Mix, Options, Result, convert};

/// A folder that holds `in.gguf`.
struct Desk(tempfile::TempDir);

impl Desk {
    fn with(tensors: &[Tensor]) -> Self {
        let mut metadata = Metadata::new();
        metadata.insert("acme.custom", 7_u8);
        metadata.insert("quantize.imatrix.file", "old");
        let desk = Self(tempfile::tempdir().unwrap());
        gruffle_gguf::write(File::create(desk.path("in.gguf")).unwrap(), &metadata, tensors).unwrap();
        desk
    }

    fn new() -> Self {
        Self::with(&[matrix(TensorType::Q4_K)])
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn convert(&self, options: impl Into<Options>, progress: impl FnMut(u64, u64)) -> Result<Gguf> {
        convert(self.path("in.gguf"), self.path("out.gguf"), options, progress)?;
        Ok(Gguf::open(self.path("out.gguf")).unwrap())
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }
}

fn matrix(kind: TensorType) -> Tensor {
    random_tensor("blk.0.ffn_up.weight", &[256, 3], kind, 1.0, 0)
}

#[test]
fn metadata_and_tensors_that_need_no_change_are_kept() {
    let source = matrix(TensorType::Q4_K);
    let file = Desk::new().convert(Mix::Q4_K_M, |_, _| {}).unwrap();
    assert_eq!(file.tensors()[0].data, source.data);
    let keys = Vec::from_iter(file.metadata().iter().map(|(key, _)| key));
    assert_eq!(keys, ["acme.custom", "general.file_type", "general.quantization_version"]);
}

#[test]
fn a_large_tensor_is_written_in_pieces_with_progress() {
    let source = random_tensor("output.weight", &[4096, 2100], TensorType::Q8_0, 1.0, 0);
    let mut reports = Vec::new();
    let desk = Desk::with(std::slice::from_ref(&source));
    let file = desk.convert(Mix::F32, |done, total| reports.push((done, total))).unwrap();
    assert!(file.tensors()[0].data == bytemuck::cast_slice::<f32, u8>(&widened(&source)));
    assert_eq!(reports, [2048, 2100].map(|rows| (rows * 4096 * 4, 2100 * 4096 * 4)));
}

#[test]
fn a_file_is_replaced_only_when_asked_even_if_it_appears_meanwhile() {
    let desk = Desk::new();
    let output = desk.path("out.gguf");
    assert_fails(desk.convert(Mix::F16, |_, _| fs::write(&output, "mine").unwrap()), "already exists");
    assert_fails(desk.convert(Mix::F16, |_, _| panic!("it should not start")), "already exists");
    assert_eq!(fs::read(&output).unwrap(), b"mine");
    desk.convert(Options::new(Mix::F16).overwrite(true), |_, _| {}).unwrap();
    assert_eq!(desk.names(), ["in.gguf", "out.gguf"]);
}

#[test]
fn a_failure_names_its_tensor_and_leaves_the_old_output() {
    let filled = |weight: f32| {
        Tensor::new("output.weight", &[32, 2], TensorType::F32, weight.to_le_bytes().repeat(64))
    };
    let foreign = Tensor::new("output.weight", &[32, 2], TensorType::Q8_1, vec![1; 72]);
    for (tensors, mix, cause) in [
        (vec![filled(f32::NAN)], Mix::F32, "output.weight cannot be converted: it holds NaN"),
        (vec![filled(1e5)], Mix::F16, "too large for F16"),
        (vec![foreign], Mix::F16, "output.weight is in Q8_1"),
        (vec![], Mix::F16, "holds no tensors"),
    ] {
        let desk = Desk::with(&tensors);
        fs::write(desk.path("out.gguf"), "old").unwrap();
        assert_fails(desk.convert(Options::new(mix).overwrite(true), |_, _| {}), cause);
        assert_eq!(fs::read(desk.path("out.gguf")).unwrap(), b"old");
        assert_eq!(desk.names(), ["in.gguf", "out.gguf"]);
    }
}

#[test]
fn a_cancelled_conversion_leaves_nothing() {
    let (desk, flag) = (Desk::new(), Arc::new(AtomicBool::new(false)));
    let options = Options::new(Mix::F16).cancel_flag(flag.clone());
    assert_fails(desk.convert(options, |_, _| flag.store(true, Ordering::Relaxed)), "cancelled");
    assert_eq!(desk.names(), ["in.gguf"]);
}

#[test]
fn what_a_killed_conversion_left_is_removed_but_not_a_running_ones() {
    let desk = Desk::new();
    for name in ["out.gguf.killed.partial", "out.gguf.active.partial", "out.gguf.mine.partial"] {
        fs::write(desk.path(name), "GGUF").unwrap();
    }
    let active = File::open(desk.path("out.gguf.active.partial")).unwrap();
    active.lock().unwrap();
    desk.convert(Mix::F16, |_, _| {}).unwrap();
    assert_eq!(desk.names(), ["in.gguf", "out.gguf", "out.gguf.active.partial", "out.gguf.mine.partial"]);
}

#[test]
fn an_output_that_cannot_be_a_file_is_named() {
    let desk = Desk::new();
    let to = |name| {
        convert(desk.path("in.gguf"), desk.path(name), Options::new(Mix::F16).overwrite(true), |_, _| {})
    };
    assert_fails(to(""), "it is a folder");
    assert_fails(to("new/"), "it is a folder");
    assert_fails(to("absent/out.gguf"), &format!("cannot write {}", desk.path("absent/out.gguf").display()));
}
