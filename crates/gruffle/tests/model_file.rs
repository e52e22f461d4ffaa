//! What an engine takes from a model's file, and that it needs the file no longer once it has loaded.

use std::fs::{self, File};
use std::path::Path;

use gruffle::{Device, Engine, Model, Options, Request, Sampling};
use gruffle_gguf::Gguf;

fn fixture(name: &str) -> Gguf {
    Gguf::open(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/{name}.gguf"))).unwrap()
}

/// Writes a fixture with a vocabulary, and with a temperature of 0 as its recommended setting.
fn write_model(name: &str, path: &Path) {
    let source = fixture(name);
    let mut metadata = source.metadata().clone();
    let size = source.tensor("token_embd.weight").unwrap().rows();
    metadata.insert("tokenizer.ggml.model", "llama");
    metadata.insert("tokenizer.ggml.tokens", Vec::from_iter((0..size).map(|id| format!("w{id}"))));
    metadata.insert("general.sampling.temp", 0.0_f32);
    gruffle_gguf::write(File::create(path).unwrap(), &metadata, source.tensors()).unwrap();
}

fn load(model: &Model) -> gruffle::Result<Engine> {
    Engine::new(model, Options::default().device(Device::Cpu).threads(1).context(32).prefix_reuse(false))
}

fn request() -> Request {
    Request::tokens([3, 4, 5]).max_tokens(16).ignore_end_tokens(true).logprobs(0)
}

fn reply(engine: &mut Engine, request: Request) -> Vec<(u32, f32)> {
    let updates = engine.generate(request).unwrap().map(Result::unwrap);
    updates.map(|update| (update.token.unwrap(), update.logprobs.unwrap().chosen)).collect()
}

#[test]
fn a_request_without_sampling_takes_the_files() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_model("llama", file.path());
    let model = Model::open(&file).unwrap();
    assert_eq!((model.sampling().temperature, model.sampling().top_k), (0.0, 40));
    let mut engine = load(&model).unwrap();
    let greedy = reply(&mut engine, request().sampling(Sampling::greedy()));
    assert_eq!(reply(&mut engine, request()), greedy);
    let mut own = Sampling::default();
    own.temperature = 5.0;
    own.seed = Some(1);
    assert_ne!(reply(&mut engine, request().sampling(own)), greedy);
}

/// Windows refuses to truncate a mapped file.
#[cfg(unix)]
#[test]
fn writing_over_the_file_changes_no_reply_and_fails_a_later_load() {
    for name in ["llama", "gemma3", "gemma4", "gpt-oss", "mamba", "qwen35moe"] {
        let file = tempfile::NamedTempFile::new().unwrap();
        write_model(name, file.path());
        let model = Model::open(&file).unwrap();
        let mut engine = load(&model).unwrap();
        let before = reply(&mut engine, request());
        let reversed = Vec::from_iter(fs::read(&file).unwrap().into_iter().rev().skip(1));
        for contents in [&reversed[..], &[]] {
            fs::write(&file, contents).unwrap();
            assert_eq!(reply(&mut engine, request()), before, "{name}");
            let error = load(&model).unwrap_err().to_string();
            assert!(error.contains("was changed while it was being read"), "{name}: {error}");
        }
    }
}

#[cfg(unix)]
#[test]
fn a_conversion_whose_source_is_cut_short_fails_and_writes_nothing() {
    use gruffle::convert::{self, Mix};

    let folder = tempfile::tempdir().unwrap();
    let [source, output] = ["in.gguf", "out.gguf"].map(|name| folder.path().join(name));
    write_model("llama", &source);
    let options = convert::Options::new("Q8_0".parse::<Mix>().unwrap());
    let error =
        convert::convert(&source, &output, options, |_, _| fs::write(&source, "").unwrap()).unwrap_err();
    assert!(error.to_string().contains("in.gguf was changed while it was being read"), "{error}");
    assert!(!output.exists());
}
