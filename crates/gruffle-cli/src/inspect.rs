//! `gruffle inspect`: what a file holds, the memory that it needs, and whether it will run.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use gruffle::{Device, Model, Options, Tokenizer};
use gruffle_core::PAGE_TOKENS;
use gruffle_gguf::{Gguf, Metadata};
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::Value as Json;

use crate::common::output::{Format, print_json};
use crate::common::source::SourceFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The context to plan for; 0 is all that the model was trained for [default: that, up to 8192]
    #[arg(short, long = "ctx-size", value_name = "N")]
    context: Option<usize>,
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    source: SourceFlags,
}

#[derive(Default, Serialize)]
struct TypeTotal {
    tensors: usize,
    weights: usize,
    bytes: usize,
}

/// What any device needs. A step's working memory comes on top, and depends on the device.
#[derive(Serialize)]
struct MemoryPlan {
    context: usize,
    weight_bytes: usize,
    cache_bytes: usize,
    state_bytes: usize,
    total_bytes: usize,
}

pub fn run(args: Args) -> Result<()> {
    let path = args.source.path()?;
    let file = Gguf::open(&path)?;
    let plan = plan(&path, args.context);
    match args.output {
        Format::Json => print_json(&to_json(&file, &plan)),
        Format::Text => Ok(print_text(&file, &plan, args.tensors)?),
    }
}

/// Fails with the reason that the file will not run.
fn plan(path: &Path, context: Option<usize>) -> gruffle::Result<MemoryPlan> {
    let model = Model::open(path)?;
    Tokenizer::open(path)?;
    let options = context.into_iter().fold(Options::default(), Options::context);
    let program = model.program();
    let limits = options.limits_for(program, model.trained_context(), Device::Auto)?;
    let weight_bytes = program.weights().iter().map(|tensor| tensor.data.len()).sum();
    let cached_elements: usize = program
        .caches()
        .iter()
        .map(|layer| limits.pages_of(layer) * 2 * layer.kv_heads * layer.head_size)
        .sum();
    let cache_bytes = PAGE_TOKENS * cached_elements * size_of::<u16>();
    let state_bytes = limits.slots * program.states().iter().sum::<usize>() * size_of::<f32>();
    Ok(MemoryPlan {
        context: limits.context,
        weight_bytes,
        cache_bytes,
        state_bytes,
        total_bytes: weight_bytes + cache_bytes + state_bytes,
    })
}

fn type_totals(file: &Gguf) -> BTreeMap<&'static str, TypeTotal> {
    let mut totals = BTreeMap::<_, TypeTotal>::new();
    for tensor in file.tensors() {
        let total = totals.entry(tensor.kind.name()).or_default();
        total.tensors += 1;
        total.weights += tensor.rows() * tensor.columns();
        total.bytes += tensor.data.len();
    }
    totals
}

fn print_text(file: &Gguf, plan: &gruffle::Result<MemoryPlan>, list_tensors: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let size = |bytes: usize| HumanBytes(bytes as u64).to_string();
    writeln!(out, "Metadata (GGUF version {})", file.version())?;
    for (key, value) in file.metadata().iter() {
        writeln!(out, "  {:<44} {value}", key.escape_debug().to_string())?;
    }
    writeln!(out, "\nTensors")?;
    for tensor in file.tensors().iter().filter(|_| list_tensors) {
        writeln!(
            out,
            "  {:<44} {:<8} {:?}",
            tensor.name.escape_debug().to_string(),
            tensor.kind,
            tensor.shape
        )?;
    }
    for (kind, TypeTotal { tensors, weights, bytes }) in type_totals(file) {
        writeln!(out, "  {kind:<8} {tensors:>5} tensors {weights:>14} weights {:>12}", size(bytes))?;
    }
    let plan = match plan {
        Ok(plan) => plan,
        Err(reason) => return writeln!(out, "\nThis file will not run: {reason}"),
    };
    writeln!(out, "\nMemory at a context of {} tokens, before a step's working memory", plan.context)?;
    let parts = [
        ("weights", plan.weight_bytes),
        ("KV cache", plan.cache_bytes),
        ("states", plan.state_bytes),
        ("total", plan.total_bytes),
    ];
    for (part, bytes) in parts.into_iter().filter(|&(_, bytes)| bytes > 0) {
        writeln!(out, "  {part:<8} {:>12}", size(bytes))?;
    }
    writeln!(out, "\nThis file will run.")
}

fn to_json(file: &Gguf, plan: &gruffle::Result<MemoryPlan>) -> Json {
    let metadata = file.metadata();
    let entries =
        metadata.iter().map(|(key, value)| (key, scalar(metadata, key).unwrap_or(value.to_string().into())));
    let tensors = file.tensors().iter();
    let tensors =
        tensors.map(|it| serde_json::json!({ "name": it.name, "type": it.kind.name(), "shape": it.shape }));
    serde_json::json!({
        "runs": plan.is_ok(),
        "reason": plan.as_ref().err().map(ToString::to_string),
        "memory": plan.as_ref().ok(),
        "version": file.version(),
        "metadata": Json::from_iter(entries),
        "tensor_types": type_totals(file),
        "tensors": Json::from_iter(tensors),
    })
}

/// None for an array, which is shown abridged: a vocabulary would be megabytes.
fn scalar(metadata: &Metadata, key: &str) -> Option<Json> {
    let attempts = [
        metadata.require::<u64>(key).map(Json::from),
        metadata.require::<i64>(key).map(Json::from),
        metadata.require::<f64>(key).map(Json::from),
        metadata.require::<bool>(key).map(Json::from),
        metadata.require::<&str>(key).map(Json::from),
    ];
    attempts.into_iter().find_map(Result::ok)
}
