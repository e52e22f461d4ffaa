//! Files that are damaged, too large, or no models at all.

use gruffle_gguf::{Gguf, Metadata, Tensor, TensorType, limits};

use crate::raw::*;
use crate::{assert_fails, open, written};

/// A file in which one quantity has the given size.
type FileOfSize = fn(usize) -> Raw;

#[test]
fn each_limit_is_accepted_and_one_more_is_not() {
    let cases: [(usize, FileOfSize); 6] = [
        (limits::KEYS, |n| (0..n).fold(Raw::new(0, n), |raw, key| raw.key(key.to_string(), U32).u32(0))),
        (limits::TENSORS, |n| (0..n).fold(Raw::new(n, 0), |raw, i| raw.tensor(&i.to_string(), &[0], 0, 0))),
        (limits::NAME_BYTES, |n| Raw::new(0, 1).key("k".repeat(n), U32).u32(0)),
        (limits::ARRAY_ITEMS, |n| Raw::new(0, 1).key("k", ARRAY).u32(U8).string(vec![0; n])),
        (limits::ARRAY_DEPTH, |n| {
            (1..n).fold(Raw::new(0, 1).key("k", ARRAY), |raw, _| raw.u32(ARRAY).count(1)).u32(U8).count(0)
        }),
        (limits::DIMENSIONS, |n| Raw::new(1, 0).tensor("t", &vec![0; n], 0, 0)),
    ];
    for (limit, file) in cases {
        open(&file(limit).pad(32).0).unwrap();
        assert_fails(open(&file(limit + 1).pad(32).0), &format!("exceeds the limit of {limit}"));
    }
}

#[test]
fn the_header_as_a_whole_has_a_limit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, Raw::new(0, 1).key("k", STRING).count(limits::HEADER_BYTES).0).unwrap();
    file.as_file().set_len(2 * limits::HEADER_BYTES as u64).unwrap();
    assert_fails(Gguf::open(&file), "key k exceeds the header's limit");
}

#[test]
fn the_alignment_is_a_multiple_of_8_within_its_limit() {
    let aligned = |bytes: usize| open(&Raw::new(0, 1).key("general.alignment", U32).u32(bytes as u32).0);
    for bytes in [8, 24, limits::ALIGNMENT] {
        aligned(bytes).unwrap();
    }
    for bytes in [0, 4, 12, limits::ALIGNMENT + 8] {
        assert_fails(aligned(bytes), &format!("general.alignment is {bytes}"));
    }
}

#[test]
fn damage_is_named() {
    let key = |value_type| Raw::new(0, 1).key("k", value_type);
    let tensor = |shape, type_id, offset| Raw::new(1, 0).tensor("t", shape, type_id, offset);
    let two = |name, offset| Raw::new(2, 0).tensor("t", &[9], 0, 0).tensor(name, &[1], 0, offset);
    for (raw, cause) in [
        (Raw::versioned(1, 0, 0), "GGUF version 1"),
        (Raw::versioned(4, 0, 0), "GGUF version 4"),
        (Raw::versioned(3_u32.swap_bytes(), 0, 0), "big-endian"),
        (Raw::new(0, 2).key("k", U32).u32(0).key("k", U32).u32(0), "key k appears twice"),
        (Raw::new(0, 1).key(b"\xFF", U32), "key number 1 has no readable name"),
        (Raw::new(0, 1).key("\x1B[2J", U32), "key number 1 has no readable name"),
        (key(13), "key k has the unknown value type 13"),
        (key(ARRAY).u32(13).count(0), "items of the unknown type 13"),
        (key(BOOL).bytes(&[2]), "has 2 for true or false"),
        (key(ARRAY).u32(STRING).count(limits::ARRAY_ITEMS), "is incomplete"),
        (tensor(&[32], 99, 0), "tensor t has the unknown type 99"),
        (tensor(&[32], 31, 0), "withdrawn"),
        (tensor(&[33], 2, 0), "[33], which is impossible in Q4_0"),
        (tensor(&[1 << 32, 1 << 32], 0, 0), "impossible in F32"),
        (tensor(&[0, 1 << 40, 1 << 40], 0, 0), "impossible in F32"),
        (tensor(&[1], 0, 4), "offset 4, which is no multiple of 32"),
        (tensor(&[64], 0, usize::MAX - 31), "is incomplete"),
        (two("t", 64), "tensor t appears twice"),
        (two("u", 32), "tensors t and u overlap"),
    ] {
        assert_fails(open(&raw.pad(32).bytes(&[0; 256]).0), cause);
    }
}

#[test]
fn a_file_of_another_kind_is_recognised() {
    for (bytes, cause) in [
        (&b""[..], "it is empty"),
        (&[0; 999], "nothing but zeros"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\xEF\xBB\xBF\r\n<!DOCTYPE html>", "a web page"),
        (b"tjgg\x03\0\0\0", "obsolete GGML"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"PK\x03\x04", "zip archive"),
        (b"\x1F\x8B\x08", "gzip"),
        (b"Entry not found\n", r#"it starts with "Entry not found\n""#),
    ] {
        assert_fails(open(bytes), cause);
    }
}

#[test]
fn a_path_that_is_no_file_is_explained() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    assert_fails(Gguf::open(folder.path()), "a folder");
    assert_fails(Gguf::open(&path), &format!("cannot read {}", path.display()));
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("gone", &path).unwrap();
        assert_fails(Gguf::open(&path), "a broken link: gone does not exist");
        assert_fails(Gguf::open("/dev/null"), "a pipe or device");
    }
}

#[test]
fn an_unfinished_download_differs_from_a_padded_vocabulary() {
    let ending_in_zeros = |rows: usize| {
        let data = [vec![1; (1024 - rows) * 1024], vec![0; rows * 1024]].concat();
        open(&written(&Metadata::new(), &[Tensor::new("output", &[256, 1024], TensorType::F32, data)]))
    };
    ending_in_zeros(100).unwrap();
    assert_fails(ending_in_zeros(200), "ends in zeros where tensor output should be");
}
