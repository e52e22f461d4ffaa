//! The sampling settings that a model's authors recommend in `generation_config.json`.

use std::path::Path;

use gruffle_gguf::Metadata;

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
    suppressed.extend(bad_words.into_iter().filter(|word| word.len() == 1).flatten());
    let vocabulary = config.size("vocab_size", None)?;
    suppressed.retain(|&id| usize::try_from(id).is_ok_and(|id| id < vocabulary));
    if !suppressed.is_empty() {
        metadata.insert("tokenizer.ggml.suppress_tokens", suppressed);
    }
    Ok(())
}
