//! Sound files.

use gruffle_gguf::{Metadata, Tensor, TensorType, Value};

use crate::raw::*;
use crate::{assert_fails, contents, open, tensor, written};

fn by_the_specification(version: u32) -> Vec<u8> {
    let keys = Raw::versioned(version, 2, 2).key("general.alignment", U32).u32(64);
    let keys = keys.key("words", ARRAY).u32(STRING).count(2).string("é").string("");
    let index = keys.tensor("gain", &[1], 0, 0).tensor("matrix", &[32, 2], 8, 64);
    index.pad(64).bytes(&1.5_f32.to_le_bytes()).pad(64).bytes(&[7; 68]).pad(64).0
}

#[test]
fn versions_2_and_3_are_read_and_3_is_written() {
    for version in [2, 3] {
        let file = open(&by_the_specification(version)).unwrap();
        assert_eq!(file.version(), version);
        assert_eq!(file.metadata().require::<Vec<&str>>("words").unwrap(), ["é", ""]);
        let gain = Tensor::new("gain", &[1], TensorType::F32, 1.5_f32.to_le_bytes().to_vec());
        let matrix = Tensor::new("matrix", &[32, 2], TensorType::Q8_0, vec![7; 68]);
        assert_eq!(contents(file.tensors()), contents(&[gain, matrix]));
        assert_eq!(written(file.metadata(), file.tensors()), by_the_specification(3));
    }
}

#[test]
fn data_may_lie_in_any_order_with_gaps_and_no_final_padding() {
    let index = Raw::new(2, 0).tensor("a", &[1], 24, 64).tensor("b", &[1], 24, 0);
    let file = open(&index.pad(32).bytes(&[2; 64]).bytes(&[1]).0).unwrap();
    assert_eq!(["a", "b"].map(|name| file.tensor(name).unwrap().row(0)), [[1], [2]]);
}

#[test]
fn a_tensor_outlives_its_file() {
    let original = tensor("a", &[8], TensorType::F16);
    let kept =
        open(&written(&Metadata::new(), std::slice::from_ref(&original))).unwrap().tensors()[0].clone();
    assert_eq!(kept.data, original.data);
}

#[test]
fn a_value_converts_to_any_type_that_holds_it() {
    let mut metadata = Metadata::new();
    metadata.insert("wide", 300_u64);
    metadata.insert("signed", vec![1_i8, -1]);
    metadata.insert("fraction", 0.1_f32);
    metadata.insert("latin", Value::String(b"caf\xE9".into()));

    assert_eq!(metadata.require::<i16>("wide").unwrap(), 300);
    assert_eq!(metadata.require::<Vec<f64>>("signed").unwrap(), [1.0, -1.0]);
    assert_eq!(metadata.require::<&[u8]>("latin").unwrap(), b"caf\xE9");
    assert_eq!(metadata.get::<bool>("absent").unwrap(), None);

    assert_fails(metadata.require::<bool>("absent"), "lacks the key absent");
    assert_fails(metadata.get::<u8>("wide"), "wide should be an integer from 0 to 255, but is 300");
    assert_fails(metadata.get::<Vec<u32>>("signed"), "but is [1, -1]");
    assert_fails(metadata.get::<u32>("fraction"), "but is 0.1");
    assert_fails(metadata.get::<&str>("latin"), "should be a string of UTF-8");
}

#[test]
fn a_long_value_prints_on_one_short_line() {
    assert_eq!(Value::from(Vec::from_iter(0..1000)).to_string(), "[0, 1, 2, 3, ...] (1000 items)");
    assert_eq!(Value::from("\n".repeat(99)).to_string(), format!("\"{}\"... (99 bytes)", r"\n".repeat(60)));
}
