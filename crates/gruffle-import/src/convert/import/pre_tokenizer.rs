//! Recognises how a byte-level BPE tokenizer splits text. GGUF stores a name for that, not the rules.

use serde_json::Value;

use super::json::Json;
use crate::convert::error::{ConvertError, Result};

/// One step of a pre-tokenizer.
#[derive(Clone, Copy)]
enum Rule {
    /// Splits around each match of this expression.
    Split(&'static str),
    /// Splits around each match of an expression that starts with this. The whole is a list of letters too long to
    /// spell out.
    SplitStarting(&'static str),
    /// Splits around each digit.
    Digits,
    /// Splits around runs of digits.
    Numbers,
    /// Splits around runs of punctuation.
    Punctuation,
    /// Maps bytes to characters, after splitting by GPT-2's expression or not.
    Bytes { gpt2_split: bool },
}

use Rule::{Bytes, Digits, Numbers, Punctuation, Split, SplitStarting};

const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const LINE_ENDS: Rule = Split(r"[\r\n]");
const CJK: Rule = Split("[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+");
const ONLY_BYTES: Rule = Bytes { gpt2_split: false };

/// Each value of `tokenizer.ggml.pre` with its rules. `starcoder` has the same rules as `smollm`, so it needs no entry.
const KNOWN: &[(&str, &[Rule])] = &[
    ("llama-bpe", &[Split(LLAMA3), ONLY_BYTES]),
    ("tekken", &[Split(TEKKEN), ONLY_BYTES]),
    ("qwen2", &[Split(QWEN2), ONLY_BYTES]),
    ("falcon", &[Punctuation, Bytes { gpt2_split: true }, Numbers, Split("[0-9][0-9][0-9]")]),
    ("falcon3", &[Punctuation, Bytes { gpt2_split: true }, Digits]),
    ("gpt-4o", &[Split(O200K), ONLY_BYTES]),
    ("gpt-2", &[Bytes { gpt2_split: true }]),
    ("smollm", &[Digits, Bytes { gpt2_split: true }]),
    ("deepseek-coder", &[LINE_ENDS, Split(r"\s?\p{L}+"), Split(r"\s?\p{P}+"), CJK, Digits, ONLY_BYTES]),
    (
        "deepseek-llm",
        &[
            LINE_ENDS,
            SplitStarting("\\s?[A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}"),
            Split("\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+"),
            Split(r"\s+$"),
            CJK,
            Digits,
            ONLY_BYTES,
        ],
    ),
];

impl Rule {
    fn matches(self, step: &Value) -> bool {
        // Files spell line ends in an expression both as escapes and as themselves.
        let expression = || {
            let isolates =
                step["type"] == "Split" && step["behavior"] == "Isolated" && step["invert"] != true;
            let expression = step["pattern"]["Regex"].as_str().filter(|_| isolates);
            expression.unwrap_or_default().replace('\r', r"\r").replace('\n', r"\n")
        };
        match self {
            Split(known) => expression() == known,
            SplitStarting(known) => expression().starts_with(known),
            Digits => step["type"] == "Digits" && step["individual_digits"] == true,
            Numbers => step["type"] == "Digits" && step["individual_digits"] == false,
            Punctuation => step["type"] == "Punctuation" && step["behavior"] == "Contiguous",
            Bytes { gpt2_split } => {
                step["type"] == "ByteLevel"
                    && step["add_prefix_space"] != true
                    && step["use_regex"].as_bool().unwrap_or(true) == gpt2_split
            }
        }
    }
}

/// The steps of one stage of `tokenizer.json`, such as its normalizer, with sequences flattened.
pub(super) fn steps<'a>(tokenizer: &'a Json, stage: &str) -> Vec<&'a Value> {
    fn flatten(step: &Value) -> Vec<&Value> {
        match ["pretokenizers", "normalizers", "processors"].iter().find_map(|key| step[key].as_array()) {
            Some(members) => members.iter().flat_map(flatten).collect(),
            None => vec![step],
        }
    }
    tokenizer.value(stage).map(flatten).unwrap_or_default()
}

/// Whether the tokenizer normalizes text to NFC. Any other normalizer is refused, but for SentencePiece's spelling of
/// spaces where the vocabulary is not `byte_level`.
pub(super) fn has_nfc(tokenizer: &Json, byte_level: bool) -> Result<bool> {
    let spells_spaces = |step: &Value| {
        (step["type"] == "Prepend" && step["prepend"] == "\u{2581}")
            || (step["type"] == "Replace"
                && step["pattern"]["String"] == " "
                && step["content"] == "\u{2581}")
    };
    let normalizers = steps(tokenizer, "normalizer");
    match normalizers.iter().find(|step| step["type"] != "NFC" && (byte_level || !spells_spaces(step))) {
        Some(step) => Err(ConvertError::Unsupported(format!(
            "GGUF cannot express the tokenizer's {} normalizer",
            step["type"]
        ))),
        None => Ok(normalizers.iter().any(|step| step["type"] == "NFC")),
    }
}

/// The value of `tokenizer.ggml.pre`.
pub(super) fn name(tokenizer: &Json) -> Result<&'static str> {
    let found = steps(tokenizer, "pre_tokenizer");
    let matches = |known: &[Rule]| {
        known.len() == found.len() && known.iter().zip(&found).all(|(known, step)| known.matches(step))
    };
    KNOWN.iter().find(|(_, known)| matches(known)).map(|&(name, _)| name).ok_or_else(|| {
        let known = KNOWN.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
        ConvertError::Unsupported(format!(
            "the pre-tokenizer in tokenizer.json is none that gruffle knows ({known})"
        ))
    })
}
