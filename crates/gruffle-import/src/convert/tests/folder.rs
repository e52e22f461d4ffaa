//! A small llama as transformers saves it, which a test may change before it converts it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use gruffle_gguf::Gguf;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::convert::{Mix, Options, Result, convert};

pub const WIDTH: usize = 32;
pub const VOCABULARY: usize = 12;
pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const SETTINGS: &str = "tokenizer_config.json";
pub const WEIGHTS: &str = "model.safetensors";

/// Shapes by name, with the row length last. Each weight in row r is r + 1.
pub type Shapes = BTreeMap<String, Vec<usize>>;

/// One layer. Its heads have 8 elements, so two of them do not add up to the width.
pub fn shapes() -> Shapes {
    let shapes: [(&str, &[usize]); 12] = [
        ("model.embed_tokens", &[VOCABULARY, WIDTH]),
        ("model.layers.0.input_layernorm", &[WIDTH]),
        ("model.layers.0.self_attn.q_proj", &[16, WIDTH]),
        ("model.layers.0.self_attn.k_proj", &[8, WIDTH]),
        ("model.layers.0.self_attn.v_proj", &[8, WIDTH]),
        ("model.layers.0.self_attn.o_proj", &[WIDTH, 16]),
        ("model.layers.0.post_attention_layernorm", &[WIDTH]),
        ("model.layers.0.mlp.gate_proj", &[256, WIDTH]),
        ("model.layers.0.mlp.up_proj", &[256, WIDTH]),
        ("model.layers.0.mlp.down_proj", &[WIDTH, 256]),
        ("model.norm", &[WIDTH]),
        ("lm_head", &[VOCABULARY, WIDTH]),
    ];
    shapes.into_iter().map(|(name, shape)| (format!("{name}.weight"), shape.into())).collect()
}

pub fn safetensors(shapes: &Shapes) -> Vec<u8> {
    let fill = |shape: &Vec<usize>| {
        let (count, columns) = (shape.iter().product(), shape[shape.len() - 1]);
        Vec::from_iter((0..count).flat_map(|index: usize| ((index / columns + 1) as f32).to_le_bytes()))
    };
    let data = Vec::from_iter(shapes.values().map(fill));
    let views = (shapes.iter().zip(&data))
        .map(|((name, shape), data)| (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

pub struct Folder(pub tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        let config = json!({
            "model_type": "llama", "num_hidden_layers": 1, "vocab_size": VOCABULARY, "hidden_size": WIDTH,
            "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8,
        });
        let tokenizer = json!({
            "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false },
            "model": { "type": "BPE", "vocab": { "a": 0, "b": 1, "ab": 2 }, "merges": ["a b"] },
        });
        let folder = Self(tempfile::tempdir().unwrap());
        folder.set(CONFIG, config).set(TOKENIZER, tokenizer).write(WEIGHTS, safetensors(&shapes()))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(name), bytes).unwrap();
        self
    }

    pub fn remove(self, name: &str) -> Self {
        fs::remove_file(self.path(name)).unwrap();
        self
    }

    /// Sets keys at the top of a JSON file, which need not exist.
    pub fn set(self, name: &str, keys: Value) -> Self {
        let text = fs::read(self.path(name)).unwrap_or_else(|_| b"{}".into());
        let mut object: serde_json::Map<_, _> = serde_json::from_slice(&text).unwrap();
        object.extend(keys.as_object().unwrap().clone());
        self.write(name, serde_json::to_string_pretty(&object).unwrap())
    }

    pub fn convert(&self, options: impl Into<Options>) -> Result<Gguf> {
        let output = self.path("out.gguf");
        convert(&self.0, &output, options.into().overwrite(true), |_, _| {})?;
        Ok(Gguf::open(output).unwrap())
    }

    pub fn import(&self) -> Result<Gguf> {
        self.convert(Mix::F32)
    }
}
