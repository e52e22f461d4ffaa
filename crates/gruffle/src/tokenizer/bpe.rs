//! Byte-level BPE: text is cut into words, and each word's bytes merge in the order of a list.

use foldhash::{HashMap, HashMapExt};

use super::error::{Result, TokenizerError};
use super::merge::Merger;
use super::pre::PreTokenizer;
use super::split::Splitter;
use super::vocabulary::{Kind, Vocabulary};

pub(super) struct Bpe {
    splitter: Splitter,
    whole_words: bool,
    /// The tokens that text can become, by their bytes.
    ids: HashMap<Box<[u8]>, u32>,
    /// A merge's place in the list, by the token that it makes and the length of its first half.
    ranks: HashMap<(u32, u32), u32>,
}

impl Bpe {
    pub fn new(vocabulary: &Vocabulary, merges: &[&str], pre: &PreTokenizer) -> Result<Self> {
        let ids = vocabulary.index(|spelling, kind| piece(spelling, kind).into());
        let mut ranks = HashMap::with_capacity(merges.len());
        let mut merged = Vec::new();
        let mut useless = 0;
        for (rank, merge) in (0..).zip(merges) {
            let (first, second) = merge.split_once(' ').ok_or_else(|| {
                TokenizerError::Damaged(format!("merge {rank}, {merge:?}, is not two tokens and a space"))
            })?;
            merged.clear();
            unspell(first, &mut merged);
            let first_length = merged.len() as u32;
            unspell(second, &mut merged);
            match ids.get(merged.as_slice()) {
                Some(&id) => _ = ranks.entry((id, first_length)).or_insert(rank),
                None => useless += 1,
            }
        }
        if useless > 0 {
            tracing::warn!("{useless} of the vocabulary's merges make no token, and are ignored");
        }
        Ok(Self { splitter: Splitter::new(pre.rules), whole_words: pre.whole_words, ids, ranks })
    }

    pub fn encode(&self, text: &[u8], merger: &mut Merger, out: &mut Vec<u32>) -> Result<()> {
        let rank = |pair: &[u8], first: usize| self.ranks.get(&(*self.ids.get(pair)?, first as u32)).copied();
        self.splitter.split(text, &mut |word| {
            if self.whole_words
                && let Some(&id) = self.ids.get(word)
            {
                out.push(id);
                return Ok(());
            }
            for symbol in merger.merge(word, word.iter().map(|_| 1), rank) {
                // Every merge makes a token, so only a single byte can lack one.
                out.push(*self.ids.get(symbol).ok_or(TokenizerError::NoTokenForByte(symbol[0]))?);
            }
            Ok(())
        })
    }
}

/// The bytes that a token stands for. Only those learned by merging are in the byte alphabet.
pub(super) fn piece(spelling: &[u8], kind: Kind) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(spelling.len());
    match (kind, str::from_utf8(spelling)) {
        (Kind::Normal, Ok(spelling)) => unspell(spelling, &mut bytes),
        _ => bytes.extend(spelling),
    }
    bytes
}

/// Undoes the byte alphabet, in which a visible Latin-1 character stands for its own code, and the characters
/// from U+0100 on stand for the 68 other bytes in order. Any other character stands for itself.
fn unspell(spelling: &str, bytes: &mut Vec<u8>) {
    for character in spelling.chars() {
        match u32::from(character) {
            code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => bytes.push(code as u8),
            code @ 0x100..=0x120 => bytes.push((code - 0x100) as u8),
            code @ 0x121..=0x142 => bytes.push((code - 0x121 + 0x7F) as u8),
            0x143 => bytes.push(0xAD),
            _ => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}
