use std::fs::File;

use gruffle_gguf::Metadata;

use crate::Folder;

/// Adds `v.gguf`, which holds a vocabulary and no tensors.
fn folder() -> Folder {
    let mut metadata = Metadata::new();
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.add_space_prefix", false);
    metadata
        .insert("tokenizer.ggml.tokens", vec!["a", "<s>", "$", "<0x0D>", "<0x0A>", "<0xFF>", "<", "s", ">"]);
    metadata.insert("tokenizer.ggml.token_type", vec![1, 3, 1, 6, 6, 6, 1, 1, 1]);
    let folder = Folder::new();
    gruffle_gguf::write(File::create(folder.path("v.gguf")).unwrap(), &metadata, &[]).unwrap();
    folder
}

#[test]
fn flags_choose_how_special_tokens_are_treated() {
    let folder = folder();
    let ids = |flags: &str| folder.stdout(&format!("tokenize -m v.gguf -p a<s> --ids {flags}"));
    assert_eq!(ids(""), "[1, 0, 1]\n");
    assert_eq!(ids("--no-bos"), "[0, 1]\n");
    assert_eq!(ids("--no-parse-special"), "[1, 0, 6, 7, 8]\n");
}

#[test]
fn a_files_bytes_are_taken_as_they_are_and_shown_one_token_a_line() {
    let folder = folder();
    folder.write("text", b"\xFF\r\n");
    let shown = folder.stdout("tokenize -m v.gguf -f text --no-bos");
    assert_eq!(Vec::from_iter(shown.lines().map(str::trim)), [r"5 -> '\xff'", r"3 -> '\r'", r"4 -> '\n'"]);
    folder.refuses("tokenize -m v.gguf -p b", 1, "byte 0x62");
}
