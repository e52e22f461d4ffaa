//! A folder's tokenizer.

use gruffle::Tokenizer;
use serde_json::{Value, json};

use super::assert_fails;
use super::folder::*;

fn tokenizer(folder: &Folder) -> Tokenizer {
    folder.import().unwrap();
    Tokenizer::open(folder.path("out.gguf")).unwrap()
}

fn with_tokenizer(keys: Value) -> Folder {
    Folder::new().set(TOKENIZER, keys)
}

fn text(folder: &Folder, key: &str) -> String {
    folder.import().unwrap().metadata().require::<&str>(&format!("tokenizer.{key}")).unwrap().into()
}

/// A field of a protocol buffer that holds under 128 bytes.
fn field(tag: u8, content: &[u8]) -> Vec<u8> {
    [&[tag << 3 | 2, content.len() as u8], content].concat()
}

#[test]
fn added_tokens_keep_their_kinds_and_roles() {
    let added = json!([
        { "id": 3, "content": "<s>", "special": true },
        { "id": 4, "content": "<think>" },
        { "id": 5, "content": "<|stop|>" },
        { "id": 6, "content": "[END]", "special": true },
    ]);
    let opening =
        json!({ "type": "TemplateProcessing", "single": [{ "SpecialToken": {} }, { "Sequence": {} }] });
    let folder = with_tokenizer(json!({ "added_tokens": added, "post_processor": opening }))
        .set(SETTINGS, json!({ "bos_token": { "content": "<s>" }, "eos_token": "<|stop|>" }))
        .set("generation_config.json", json!({ "eos_token_id": [6, 5] }));
    let tokenizer = tokenizer(&folder);
    let ids = tokenizer.encode("<think>aba<|stop|>[END]").unwrap();
    assert_eq!(ids, [3, 4, 2, 0, 5, 6]);
    assert_eq!(tokenizer.decode(&ids), "<think>aba");
    assert_eq!(Vec::from_iter((0..99).filter(|&id| tokenizer.is_end(id))), [5, 6]);
    assert_eq!(tokenizer.vocabulary_size(), VOCABULARY, "the rest is padding");
}

#[test]
fn sentencepiece_comes_from_either_of_its_files() {
    let pieces =
        [("<unk>", 0.0), ("▁", 0.0), ("a", 0.0), ("b", 0.0), ("▁a", -2.0), ("ab", -1.0), ("<0x21>", 0.0)];
    let piece = |(text, score): (&str, f32)| {
        field(1, &[&field(1, text.as_bytes()), &[2 << 3 | 5][..], &score.to_le_bytes()].concat())
    };
    let (listed, trained_as_bpe) = (pieces.map(piece).concat(), field(2, &[3 << 3, 2]));
    let original = |bytes: &[u8]| Folder::new().remove(TOKENIZER).write("tokenizer.model", bytes);

    let vocab = Value::from_iter(pieces.iter().zip(0..).map(|(&(text, _), id)| (text, id)));
    let exported = with_tokenizer(json!({
        "pre_tokenizer": { "type": "Metaspace", "prepend_scheme": "first" },
        "model": { "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": [["a", "b"], ["▁", "a"]] },
    }));
    for folder in [original(&[&listed[..], &trained_as_bpe].concat()), exported] {
        let folder = folder.set(SETTINGS, json!({ "add_bos_token": false, "legacy": false }));
        assert_eq!(text(&folder, "ggml.prepend_scheme"), "first");
        assert_eq!(tokenizer(&folder).encode("ab a!").unwrap(), [1, 5, 4, 6]);
    }
    let normalizing = [&listed[..], &trained_as_bpe, &field(3, &field(2, b"table"))].concat();
    assert_fails(original(&normalizing).import(), "the normalizer in tokenizer.model");
    assert_fails(original(&listed).import(), "not a whole SentencePiece model");
}

#[test]
fn every_token_that_ends_generation_is_kept() {
    let folder = Folder::new().set("generation_config.json", json!({ "eos_token_id": [7, 3, 4, 5, 6] }));
    assert_eq!(tokenizer(&folder).ends(), [7, 3, 4, 5, 6]);
}

#[test]
fn the_normalizer_and_the_other_settings_of_a_tokenizer_are_kept() {
    let vocab = json!({ "e": 0, "Ì": 1, "ģ": 2, "Ã": 3, "©": 4, "Ġ": 5, "ee": 6 });
    let added =
        json!([{ "id": 7, "content": "<l>", "lstrip": true }, { "id": 8, "content": "<r>", "rstrip": true }]);
    let ids = |normalizer: Value, ignore_merges: bool, text: &str| {
        let model = json!({ "type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": ignore_merges });
        let folder =
            with_tokenizer(json!({ "normalizer": normalizer, "model": model, "added_tokens": added }));
        tokenizer(&folder).encode(text).unwrap()
    };
    assert_eq!(ids(json!({ "type": "NFC" }), false, "e\u{301}"), [3, 4]);
    assert_eq!(ids(Value::Null, false, "e\u{301}"), [0, 1, 2]);
    assert_eq!([false, true].map(|ignores| ids(Value::Null, ignores, "ee")), [vec![0, 0], vec![6]]);
    assert_eq!(ids(Value::Null, false, " <l> <r> "), [7, 5, 8]);
}

#[test]
fn a_pre_tokenizer_is_named_by_its_steps() {
    let steps = json!([{ "type": "Digits", "individual_digits": true }, { "type": "ByteLevel" }]);
    let folder = with_tokenizer(json!({ "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps } }));
    assert_eq!([text(&folder, "ggml.pre"), text(&Folder::new(), "ggml.pre")], ["smollm", "gpt-2"]);
}

#[test]
fn a_template_file_wins_over_the_settings() {
    let named =
        json!([{ "name": "tool_use", "template": "tools" }, { "name": "default", "template": "plain" }]);
    let folder = Folder::new().set(SETTINGS, json!({ "chat_template": named }));
    assert_eq!([text(&folder, "chat_template"), text(&folder, "chat_template.tool_use")], ["plain", "tools"]);
    std::fs::create_dir(folder.path("additional_chat_templates")).unwrap();
    let folder =
        folder.write("chat_template.jinja", "own").write("additional_chat_templates/tool_use.jinja", "calls");
    assert_eq!([text(&folder, "chat_template"), text(&folder, "chat_template.tool_use")], ["own", "calls"]);
}

#[test]
fn a_tokenizer_that_gguf_cannot_express_is_refused() {
    let model =
        |vocab: Value, merge: &str| json!({ "model": { "type": "BPE", "vocab": vocab, "merges": [merge] } });
    for (keys, cause) in [
        (
            json!({ "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": true } }),
            "none that gruffle knows",
        ),
        (json!({ "pre_tokenizer": null }), "neither byte-level BPE nor SentencePiece"),
        (json!({ "normalizer": { "type": "Lowercase" } }), "Lowercase"),
        (json!({ "model": { "type": "WordPiece" } }), "model.type to WordPiece"),
        (model(json!({ "a": 0, "b": 0 }), "a b"), "two tokens have the id 0"),
        (model(json!({ "a": VOCABULARY }), "a b"), "vocab_size is 12, but the tokenizer has ids up to 12"),
        (model(json!({ "a": 0 }), "ab"), "only one side"),
    ] {
        assert_fails(with_tokenizer(keys).import(), cause);
    }
}
