//! SentencePiece's `tokenizer.model`: the few fields of that protocol buffer that a vocabulary needs.

use std::path::Path;

use prost::Message;

use super::json::read_bytes;
use crate::convert::error::{ConvertError, Result};

const BPE: i32 = 2;

#[derive(Message)]
pub(super) struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
pub(super) struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    pub score: f32,
    /// The piece's type, numbered as GGUF's token types are.
    #[prost(int32, optional, tag = "3")]
    pub kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3")]
    algorithm: Option<i32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes, tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    add_dummy_prefix: Option<bool>,
}

impl ModelProto {
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join("tokenizer.model");
        let Some(bytes) = read_bytes(&path)? else { return Ok(None) };
        // The trainer's settings follow the pieces, so a file that is cut short lacks them.
        match Self::decode(bytes.as_slice()) {
            Ok(model @ Self { trainer: Some(Trainer { algorithm: Some(BPE) }), .. }) => Ok(Some(model)),
            Ok(Self { trainer: Some(_), .. }) => Err(ConvertError::Unsupported(format!(
                "{} is not a BPE model, and gruffle cannot import SentencePiece's other kinds",
                path.display()
            ))),
            _ => Err(ConvertError::Source(format!("{} is not a whole SentencePiece model", path.display()))),
        }
    }

    /// Whether it normalizes text by a table, such as that of NFKC.
    pub fn maps_characters(&self) -> bool {
        self.normalizer.as_ref().is_some_and(|normalizer| !normalizer.precompiled_charsmap.is_empty())
    }

    pub fn adds_space(&self) -> bool {
        self.normalizer.as_ref().and_then(|normalizer| normalizer.add_dummy_prefix).unwrap_or(true)
    }
}
