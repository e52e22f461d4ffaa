//! Special tokens that swallow the white space beside them: `lstrip` and `rstrip` in transformers.

use std::collections::BTreeSet;

use gruffle_gguf::Metadata;

use super::error::Result;
use super::special::Found;
use super::vocabulary::{TokenType, Vocabulary};

/// The special tokens of Phi-3 and Phi-4-mini that leave white space alone.
const NEVER_STRIP: &[&[u8]] = &[b"<unk>", b"<s>", b"<|endoftext|>", b"<|endofprompt|>"];

pub(super) struct Stripping {
    left: BTreeSet<u32>,
    right: BTreeSet<u32>,
}

impl Stripping {
    /// Reads the lists of such tokens that gruffle's imports have. Other files lack them, so the Phi models are
    /// recognised.
    pub fn read(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let name = metadata.get::<&[u8]>("general.name")?.unwrap_or_default();
        let is_phi = names_phi3(name) || metadata.get("general.architecture")? == Some("phi3");
        // An import leaves out only a list that would be empty.
        let is_import = metadata.value("gruffle.import_version").is_some();
        let is_phi4 = vocabulary.has("<|im_sep|>") && metadata.get("tokenizer.ggml.pre")? == Some("dbrx");

        let side = |key: &str, strips: &dyn Fn(&[u8]) -> bool| -> Result<BTreeSet<u32>> {
            if let Some(listed) = metadata.get::<Vec<u32>>(key)? {
                return Ok(listed.into_iter().collect());
            }
            let special = vocabulary
                .tokens()
                .filter(|(.., kind)| matches!(kind, TokenType::Control | TokenType::UserDefined));
            Ok(special.filter(|(_, spelling, _)| !is_import && strips(spelling)).map(|(id, ..)| id).collect())
        };
        Ok(Self {
            left: side("tokenizer.ggml.lstrip_token_ids", &|_| is_phi4)?,
            right: side("tokenizer.ggml.rstrip_token_ids", &|spelling| {
                is_phi4 || (is_phi && !NEVER_STRIP.contains(&spelling))
            })?,
        })
    }

    /// The token with the white space that it swallows, which starts no earlier than `from`.
    pub fn widen(&self, text: &[u8], from: usize, Found { id, mut start, mut end }: Found) -> Found {
        if self.left.contains(&id)
            && let Some(last) = text[from..start].utf8_chunks().last()
            && last.invalid().is_empty()
        {
            start -= last.valid().len() - last.valid().trim_end().len();
        }
        if self.right.contains(&id) {
            while let Some(space) = first_character(&text[end..]).filter(|next| next.is_whitespace()) {
                end += space.len_utf8();
            }
        }
        Found { id, start, end }
    }
}

/// Whether a model's name has Phi-3 at the start of a word, which "Delphi 3B" does not.
fn names_phi3(name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(name).to_lowercase();
    name.match_indices("phi").any(|(at, phi)| {
        let version = name[at + phi.len()..].trim_start_matches([' ', '-', '_']);
        !name[..at].ends_with(char::is_alphabetic) && version.starts_with('3')
    })
}

/// The character that `text` starts with. It reads four bytes at most, so that its time does not grow with the text.
fn first_character(text: &[u8]) -> Option<char> {
    text[..text.len().min(4)].utf8_chunks().next()?.valid().chars().next()
}
