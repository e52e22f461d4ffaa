//! The writer refuses to make what the reader would refuse.

use std::io;

use gruffle_gguf::TensorType::{F32, Q4_0};
use gruffle_gguf::{Metadata, TensorType, Writer};

use crate::assert_fails;

fn writer(tensors: &[(&str, &[usize], TensorType)]) -> io::Result<Writer<io::Sink>> {
    Writer::new(io::sink(), &Metadata::new(), tensors.iter().copied())
}

#[test]
fn an_unsound_header_is_not_written() {
    assert_fails(writer(&[("a", &[33], Q4_0)]), "a cannot have the shape [33] in Q4_0");
    assert_fails(writer(&[("a", &[1], F32), ("a", &[1], F32)]), "tensor a appears twice");
    assert_fails(writer(&[("a", &[1; 5], F32)]), "5 dimensions");
    assert_fails(writer(&[("", &[1], F32)]), "no readable name");
}

#[test]
fn the_data_must_fill_the_tensors_exactly() {
    let fed = |bytes: usize| {
        let mut writer = writer(&[("a", &[2], F32), ("b", &[1], F32)])?;
        writer.write_data(&vec![1; bytes])?;
        writer.finish()
    };
    assert_fails(fed(11), "incomplete");
    fed(12).unwrap();
    assert_fails(fed(13), "more data");
}

#[test]
fn a_full_disk_is_an_error() {
    let error = gruffle_gguf::write(&mut [0; 8][..], &Metadata::new(), &[]).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::WriteZero);
}
