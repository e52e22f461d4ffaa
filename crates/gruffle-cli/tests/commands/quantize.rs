use std::fs;

use assert_cmd::assert::OutputAssertExt;
use gruffle_gguf::{Gguf, TensorType};

use crate::Folder;

#[test]
fn the_result_runs_and_is_the_same_on_any_number_of_threads() {
    let folder = Folder::new();
    assert_eq!(folder.stdout("quantize m.gguf one.gguf q4_0 -t 1"), "");
    folder.stdout("quantize m.gguf three.gguf Q4_0 -t 3");
    assert!(fs::read(folder.path("one.gguf")).unwrap() == fs::read(folder.path("three.gguf")).unwrap());
    assert_ne!(folder.stdout("run -m one.gguf -p a -n 8 --temp 0"), "");
}

#[test]
fn pure_gives_every_matrix_one_type() {
    let folder = Folder::new();
    let is_uniform = |flag: &str| {
        folder.stdout(&format!("quantize m.gguf out.gguf Q4_0 --overwrite {flag}"));
        let file = Gguf::open(folder.path("out.gguf")).unwrap();
        file.tensors().iter().all(|tensor| tensor.rows() == 1 || tensor.kind == TensorType::Q4_0)
    };
    assert_eq!([is_uniform(""), is_uniform("--pure")], [false, true]);
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let folder = Folder::new();
    let model = fs::read(folder.path("m.gguf")).unwrap();
    folder.refuses("quantize m.gguf m.gguf Q4_0", 1, "m.gguf already exists; pass --overwrite");
    folder.refuses("quantize models/absent.gguf out.gguf Q4_0", 1, "cannot read models/absent.gguf");
    folder.refuses("quantize . out.gguf Q4_0", 1, "has no config.json");
    folder.refuses("quantize no/such out.gguf Q4_0 --offline", 1, "taken for a repository: offline");
    folder.command("quantize m.gguf out.gguf Q9").assert().code(2);
    assert!(fs::read(folder.path("m.gguf")).unwrap() == model && !folder.path("out.gguf").exists());
}
