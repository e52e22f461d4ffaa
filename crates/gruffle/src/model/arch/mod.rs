//! Architectures. Each is one file that checks a model's keys and tensors and emits its [`Program`].

mod bert;
mod deepseek2;
mod dialects;
mod gemma2;
mod gemma3;
mod gemma4;
mod gemma4_assistant;
mod gemma_embedding;
mod glm4moe;
mod gpt_oss;
mod granite;
mod head_file;
mod lfm2;
mod llama;
mod mamba;
mod mtp;
mod nemotron_h;
mod phi3;
mod qwen;
mod qwen35;
mod smollm3;

use gruffle_core::{Program, Tensor, Value};
use gruffle_gguf::Metadata;

use super::parts::{Keys, Net, Weights};
use super::task::Pooling;
use super::vision::Projector;
use crate::error::{Error, Result};
pub use head_file::HeadFile;

/// Adds an architecture's ops, and returns the logits.
type Build = fn(&mut Net) -> Result<Value>;

/// The architectures that gruffle runs, by the value of `general.architecture`.
pub(super) const ARCHITECTURES: &[(&str, Build)] = &[
    ("llama", llama::build),
    ("deepseek2", deepseek2::build),
    ("gemma2", gemma2::build),
    ("bert", bert::build_bert),
    ("gemma-embedding", gemma_embedding::build),
    ("gemma3", gemma3::build),
    ("gemma4", gemma4::build),
    ("glm4moe", glm4moe::build),
    ("gpt-oss", gpt_oss::build),
    ("granite", granite::build),
    ("granitehybrid", granite::build),
    ("granitemoe", granite::build),
    ("lfm2", lfm2::build),
    ("lfm2moe", lfm2::build),
    ("mamba", mamba::build_mamba),
    ("mamba2", mamba::build_mamba2),
    ("mistral3", llama::build),
    ("mistral4", deepseek2::build),
    ("nemotron_h", nemotron_h::build),
    ("nemotron_h_moe", nemotron_h::build),
    ("nomic-bert", bert::build_nomic),
    ("phi3", phi3::build),
    ("qwen2", qwen::build_qwen2),
    ("qwen2vl", qwen::build_qwen2),
    ("qwen3", qwen::build_qwen3),
    ("qwen3moe", qwen::build_qwen3),
    ("qwen3next", qwen35::build),
    ("qwen3vl", qwen::build_qwen3),
    ("qwen3vlmoe", qwen::build_qwen3),
    ("qwen35", qwen35::build),
    ("qwen35moe", qwen35::build),
    ("smollm3", smollm3::build),
];

/// A file's program, with what is needed to build it again for another context.
pub(super) struct Built {
    pub program: Program,
    pub trained_context: usize,
    /// Whether another context might give another program.
    pub depends_on_context: bool,
    pub pooling: Option<Pooling>,
}

/// The program for sequences of at most `context` tokens, or else of as many as the model was trained for.
pub(super) fn build(
    metadata: &Metadata,
    tensors: &[Tensor],
    head: Option<&HeadFile>,
    projector: Option<&Projector>,
    context: Option<usize>,
) -> Result<Built> {
    let architecture = metadata.require::<&str>("general.architecture")?;
    refuse_companions(metadata, architecture, tensors)?;
    let Some((_, build)) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture) else {
        let known = ARCHITECTURES.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        return Err(Error::Unsupported(format!(
            "the architecture {architecture:?} is not supported; gruffle runs {known}"
        )));
    };
    if tensors.is_empty() {
        return Err(Error::Model("the file has no tensors: it holds only metadata or a vocabulary".into()));
    }
    let metadata = dialects::standard_keys(metadata, architecture)?;
    let keys = Keys::new(&metadata, architecture);
    let trained_context = keys.size("context_length")?;
    let mut net = Net::new(keys, Weights::new(tensors), context.unwrap_or(trained_context))?;
    let attach = head.map(|head| attacher(architecture, head)).transpose()?;
    let usual = if net.has("cls.output") { Pooling::Rank } else { Pooling::Mean };
    let pooling = Pooling::read(&metadata, dialects::is_encoder(architecture).then_some(usual))?;
    net.pooling = pooling;
    net.images = projector.map(|projector| projector.input_of(architecture, net.width)).transpose()?;
    net.keeps_all_rows = head.is_some_and(|head| !head.is_assistant())
        || matches!(pooling, Some(Pooling::Mean | Pooling::First));
    let logits = build(&mut net)?;
    let depends_on_context = net.depends_on_context;
    let program = match head.zip(attach) {
        Some((head, attach)) => attach(net, logits, head)?,
        None => net.finish(logits)?,
    };
    Ok(Built { program, trained_context, depends_on_context, pooling })
}

/// Finishes a model's program, given its logits, with the ops of a drafting head.
type Attach = for<'a> fn(Net<'a>, Value, &'a HeadFile) -> Result<Program>;

fn attacher(architecture: &str, head: &HeadFile) -> Result<Attach> {
    match (architecture, head.architecture()) {
        ("gemma4", _) if head.is_assistant() => Ok(gemma4_assistant::attach),
        ("qwen35" | "qwen35moe" | "qwen3next", own) if own == architecture => {
            Ok(|net, logits, file| mtp::attach(net, logits, file, qwen35::MTP_LAYER))
        }
        ("glm4moe", "glm4moe") => Ok(|net, logits, file| mtp::attach(net, logits, file, glm4moe::MTP_LAYER)),
        ("deepseek2", "deepseek2") => {
            Ok(|net, logits, file| mtp::attach(net, logits, file, deepseek2::MTP_LAYER))
        }
        (_, own) => Err(Error::Unsupported(format!("a head of {own:?} cannot draft for {architecture:?}"))),
    }
}

/// Refuses the files that are published beside a model, since users often download one in its place.
fn refuse_companions(metadata: &Metadata, architecture: &str, tensors: &[Tensor]) -> Result<()> {
    let kind = match (metadata.get::<&str>("general.type")?, architecture) {
        (Some("adapter"), _) => "a LoRA adapter (for --lora)",
        (Some("mmproj" | "projector"), _) | (_, "clip") => "a multimodal projector (for --mmproj)",
        (_, "controlvector") => "a control vector",
        _ if HeadFile::is_alone(metadata, tensors) => "a drafting head (for -md)",
        _ => return Ok(()),
    };
    Err(Error::Unsupported(format!("the file is {kind}, not a language model: give the model's own file")))
}
