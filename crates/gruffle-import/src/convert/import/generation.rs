//! The sampling settings that a model's authors recommend in `generation_config.json`.

use std::path::Path;

use gruffle_gguf::Metadata;
use serde_json::json;

use super::json::Json;
use crate::convert::error::Result;

/// Each setting's name in transformers, and after `general.sampling.` in GGUF.
const NUMBERS: [(&str, &str); 6] = [
    ("temperature", "temp"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
    ("presence_penalty", "penalty_present"),
    ("frequency_penalty", "penalty_freq"),
];

/// The numbers that turn on a sampler that gruffle lacks, each with the value that leaves it off.
const LACKING_NUMBERS: [(&str, f32); 8] = [
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("penalty_alpha", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
];
/// The lists that turn on a sampler that gruffle lacks, unless they are empty.
const LACKING_LISTS: [&str; 3] = ["begin_suppress_tokens", "sequence_bias", "stop_strings"];

/// Adds the recommended settings to `metadata`, which must already name the tokens that end generation.
pub(super) fn import(folder: &Path, config: &Json, metadata: &mut Metadata) -> Result<()> {
    let own_file = Json::read(folder, "generation_config.json")?;
    // Older checkpoints keep these settings in `config.json`.
    let settings = if own_file.exists() { &own_file } else { config };
    for (from, to) in NUMBERS {
        if let Some(number) = settings.get::<f32>(from)? {
            metadata.insert(format!("general.sampling.{to}"), number);
        }
    }
    if settings.value("repetition_penalty").is_some() {
        // transformers penalizes the tokens of the whole sequence.
        metadata.insert("general.sampling.penalty_last_n", -1_i32);
    }
    if let Some(count) = settings.get::<f64>("top_k")? {
        // Both 0 and -1 turn top-k off.
        metadata.insert("general.sampling.top_k", count.max(0.0) as i32);
    }
    // Old versions of transformers wrote `do_sample: false` into every `config.json`, where it recommends nothing.
    if own_file.get("do_sample")? == Some(false) {
        metadata.insert("general.sampling.temp", 0.0_f32);
    }

    let mut suppressed: Vec<i32> = settings.get("suppress_tokens")?.unwrap_or_default();
    let bad_words: Vec<Vec<i32>> = settings.get("bad_words_ids")?.unwrap_or_default();
    let (bad_tokens, bad_phrases): (Vec<_>, _) = bad_words.into_iter().partition(|word| word.len() == 1);
    // transformers never bans an end token as a bad word, since no answer could then end.
    let mut ends: Vec<i32> = metadata.get("tokenizer.ggml.eos_token_ids")?.unwrap_or_default();
    ends.extend(metadata.get::<i32>("tokenizer.ggml.eos_token_id")?);
    suppressed.extend(bad_tokens.into_iter().flatten().filter(|id| !ends.contains(id)));
    let vocabulary = config.size("vocab_size", None)?;
    suppressed.retain(|&id| usize::try_from(id).is_ok_and(|id| id < vocabulary));
    if !suppressed.is_empty() {
        metadata.insert("tokenizer.ggml.suppress_tokens", suppressed);
    }
    keep_lacking(settings, &bad_phrases, metadata)
}

/// Keeps the settings that gruffle cannot apply under their own names, lists as JSON, so that every load of the
/// file names them. They are only advice on sampling, so they are no reason to refuse the model.
fn keep_lacking(settings: &Json, bad_phrases: &[Vec<i32>], metadata: &mut Metadata) -> Result<()> {
    for (name, off) in LACKING_NUMBERS {
        if let Some(number) = settings.get::<f32>(name)?.filter(|&number| number != off) {
            metadata.insert(format!("general.sampling.{name}"), number);
        }
    }
    for name in LACKING_LISTS {
        if let Some(list) = settings.value(name).filter(|&list| *list != json!([])) {
            metadata.insert(format!("general.sampling.{name}"), list.to_string().as_str());
        }
    }
    if !bad_phrases.is_empty() {
        metadata.insert("general.sampling.bad_words_ids", json!(bad_phrases).to_string().as_str());
    }
    Ok(())
}
