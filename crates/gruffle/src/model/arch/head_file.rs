//! The keys and tensors of a drafting head, in the model's file or in one of its own.

use gruffle_core::Tensor;
use gruffle_gguf::Metadata;

use crate::model::parts::{HEAD_PREFIX, Keys, Weights};

#[derive(Clone)]
pub struct HeadFile {
    metadata: Metadata,
    /// The file's tensors, renamed so that none is taken for the model's of the same name.
    tensors: Vec<Tensor>,
}

fn architecture(metadata: &Metadata) -> &str {
    metadata.get("general.architecture").ok().flatten().unwrap_or_default()
}

fn takes_mtp_head(metadata: &Metadata) -> bool {
    matches!(architecture(metadata), "qwen35" | "qwen35moe" | "qwen3next" | "glm4moe" | "deepseek2")
}

fn has_mtp_block(tensors: &[Tensor]) -> bool {
    tensors.iter().any(|tensor| tensor.name.ends_with(".nextn.eh_proj.weight"))
}

impl HeadFile {
    pub fn new(metadata: &Metadata, tensors: &[Tensor]) -> Self {
        let rename = |Tensor { name, shape, kind, data, .. }: &Tensor| {
            Tensor::new(format!("{HEAD_PREFIX}{name}"), shape, *kind, data.clone())
        };
        Self { metadata: metadata.clone(), tensors: tensors.iter().map(rename).collect() }
    }

    /// Whether a file has a head and no model.
    pub fn is_alone(metadata: &Metadata, tensors: &[Tensor]) -> bool {
        let has_first_layer = tensors.iter().any(|tensor| tensor.name.starts_with("blk.0."));
        architecture(metadata) == "gemma4-assistant" || (has_mtp_block(tensors) && !has_first_layer)
    }

    /// Whether a model's file has a head too, of a kind that gruffle runs.
    pub fn is_within(metadata: &Metadata, tensors: &[Tensor]) -> bool {
        takes_mtp_head(metadata) && has_mtp_block(tensors)
    }

    /// Whether gruffle runs a head for a model of this architecture.
    pub fn exists_for(metadata: &Metadata) -> bool {
        takes_mtp_head(metadata) || architecture(metadata) == "gemma4"
    }

    pub fn architecture(&self) -> &str {
        architecture(&self.metadata)
    }

    pub fn is_assistant(&self) -> bool {
        self.architecture() == "gemma4-assistant"
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub(super) fn keys(&self) -> Keys<'_> {
        Keys::new(&self.metadata, self.architecture())
    }

    pub(super) fn weights(&self) -> Weights<'_> {
        Weights::of_head(&self.tensors)
    }
}
