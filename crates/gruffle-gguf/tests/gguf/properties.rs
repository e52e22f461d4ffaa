//! Seeded property tests: every run draws the same cases.

use gruffle_gguf::{Array, Metadata, Tensor, TensorType, Value, Writer, limits};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;

use crate::{contents, open, tensor, written};

/// Any of the enum's variants that hold numbers or truth values.
macro_rules! plain {
    ($enum:ident, $content:expr) => {
        plain!($enum, $content, U8 I8 U16 I16 U32 I32 U64 I64 F32 F64 Bool)
    };
    ($enum:ident, $content:expr, $($variant:ident)*) => {
        prop_oneof![$($content.prop_map($enum::$variant)),*]
    };
}

fn one<T: Arbitrary>() -> impl Strategy<Value = T> {
    any::<T>()
}

fn few<T: Arbitrary>() -> impl Strategy<Value = Vec<T>> {
    vec(any::<T>(), 0..4)
}

fn value() -> impl Strategy<Value = Value> {
    let strings = vec(few::<u8>(), 0..4).prop_map(|items| Array::String(items.into_iter().collect()));
    let flat = prop_oneof![plain!(Array, few()), strings];
    let array = flat.prop_recursive(3, 8, 3, |inner| vec(inner, 0..3).prop_map(Array::Array));
    prop_oneof![plain!(Value, one()), few().prop_map(Value::String), array.prop_map(Value::Array)]
}

fn model() -> impl Strategy<Value = (Metadata, Vec<Tensor>)> {
    const NAME: &str = "[a-z.é ]{1,9}";
    let layout = (select(TensorType::ALL), vec(0..3_usize, 1..=limits::DIMENSIONS));
    let parts = (btree_map(NAME, value(), 0..6), prop::option::of(1..9_u32), btree_map(NAME, layout, 0..4));
    parts.prop_map(|(keys, alignment, layouts)| {
        let mut metadata = Metadata::new();
        let alignment = alignment.map(|words| ("general.alignment".into(), (8 * words).into()));
        for (key, value) in keys.into_iter().rev().chain(alignment) {
            metadata.insert(key, value);
        }
        let tensors = layouts.into_iter().map(|(name, (kind, mut shape))| {
            shape[0] *= kind.block_weights();
            tensor(&name, &shape, kind)
        });
        (metadata, tensors.collect())
    })
}

fn check<S: Strategy>(cases: S, test: impl Fn(S::Value)) {
    let passes = |case| {
        test(case);
        Ok(())
    };
    TestRunner::deterministic().run(&cases, passes).unwrap();
}

#[test]
fn what_is_written_is_read_back_in_order() {
    check(model(), |(metadata, tensors)| {
        let file = open(&written(&metadata, &tensors)).unwrap();
        assert!(file.metadata().iter().eq(metadata.iter()));
        assert_eq!(contents(file.tensors()), contents(&tensors));
    });
}

#[test]
fn the_writer_takes_data_in_pieces_of_any_size() {
    check((model(), 1..99_usize), |((metadata, tensors), size)| {
        let index = tensors.iter().map(|tensor| (&*tensor.name, &*tensor.shape, tensor.kind));
        let mut writer = Writer::new(Vec::new(), &metadata, index).unwrap();
        let data: Vec<u8> = tensors.iter().flat_map(|tensor| tensor.data.clone()).collect();
        data.chunks(size).for_each(|piece| writer.write_data(piece).unwrap());
        assert_eq!(writer.finish().unwrap(), written(&metadata, &tensors));
    });
}

#[test]
fn a_file_cut_anywhere_is_incomplete_or_has_lost_only_padding() {
    check((model(), vec(any::<Index>(), 8)), |((metadata, tensors), cuts)| {
        let bytes = written(&metadata, &tensors);
        for cut in cuts {
            match open(&bytes[..cut.index(bytes.len())]) {
                Ok(file) => assert_eq!(written(file.metadata(), file.tensors()), bytes),
                Err(error) => assert!(error.to_string().contains("is incomplete"), "{error}"),
            }
        }
    });
}

#[test]
fn a_damaged_file_gives_one_line_or_tensors_that_lie_within_it() {
    let patch = prop_oneof![
        vec(any::<u8>(), 1),
        select(&[0, 1 << 31, 1 << 32, 1 << 62, 1 << 63, u64::MAX][..]).prop_map(|n| n.to_le_bytes().to_vec()),
    ];
    check((model(), vec((any::<Index>(), patch), 32)), |((metadata, tensors), patches)| {
        let sound = written(&metadata, &tensors);
        let before_data = sound.len() - tensors.iter().map(|tensor| tensor.data.len()).sum::<usize>();
        for (at, patch) in patches {
            let mut bytes = sound.clone();
            bytes[at.index(before_data)..].iter_mut().zip(patch).for_each(|(byte, new)| *byte = new);
            match open(&bytes) {
                Ok(file) => {
                    let sizes = file.tensors().iter().map(|tensor| tensor.rows() * tensor.row_bytes());
                    assert!(sizes.sum::<usize>() < bytes.len());
                }
                Err(error) => assert!(!error.to_string().contains(char::is_control), "{error}"),
            }
        }
    });
}
