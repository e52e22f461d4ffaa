//! Byte-level BPE: text is cut into words, and each word's bytes merge in the order of a list.

use super::error::{Result, TokenizerError};
use super::merge::Merger;
use super::pieces::{Index, Pieces};
use super::pre::PreTokenizer;
use super::ranks::MergeRanks;
use super::split::Splitter;
use super::vocabulary::{TokenType, Vocabulary};

pub(super) struct Bpe {
    splitter: Splitter,
    ignore_merges: bool,
    index: Index,
    ranks: MergeRanks,
}

impl Bpe {
    pub fn new(
        vocabulary: &Vocabulary,
        pieces: Pieces,
        merges: &[&[u8]],
        pre: &PreTokenizer,
    ) -> Result<Self> {
        let index = Index::new(vocabulary, pieces);
        let ranks = MergeRanks::new(&index, merges, unspell)?;
        Ok(Self { splitter: Splitter::new(pre.rules), ignore_merges: pre.ignore_merges, index, ranks })
    }

    pub fn encode(&self, text: &[u8], merger: &mut Merger, out: &mut Vec<u32>) -> Result<()> {
        let Self { index, ranks, .. } = self;
        let rank = |pair: &[u8], seam: usize| ranks.get(index, pair, seam);
        self.splitter.split(text, &mut |word| {
            if self.ignore_merges
                && let Some(id) = index.get(word)
            {
                out.push(id);
                return Ok(());
            }
            for symbol in merger.merge(word, word.iter().map(|_| 1), rank) {
                // Every merge makes a token, so only a single byte can lack one.
                out.push(index.get(symbol).ok_or(TokenizerError::NoTokenForByte(symbol[0]))?);
            }
            Ok(())
        })
    }
}

/// Appends the bytes that a token stands for. Special tokens are not in the byte alphabet.
pub(super) fn write_piece(spelling: &[u8], kind: TokenType, bytes: &mut Vec<u8>) {
    match kind {
        TokenType::Normal => unspell(spelling, bytes),
        TokenType::Control | TokenType::UserDefined | TokenType::Unused => bytes.extend(spelling),
    }
}

/// Undoes GPT-2's byte alphabet, in which a visible Latin-1 character stands for its own code, and the characters from
/// U+0100 on stand for the 68 other bytes in order. Anything else stands for itself. The alphabet takes at most two
/// bytes of UTF-8, and decoding just those keeps long lists of merges quick to load.
fn unspell(mut spelling: &[u8], bytes: &mut Vec<u8>) {
    while let [first, rest @ ..] = spelling {
        let code = match (first, rest) {
            (0xC2..=0xC5, [second @ 0x80..=0xBF, ..]) => {
                u32::from(first & 0x1F) << 6 | u32::from(second & 0x3F)
            }
            _ => 0,
        };
        let (byte, length) = match code {
            0xA1..=0xAC | 0xAE..=0xFF => (code, 2),
            0x100..=0x120 => (code - 0x100, 2),
            0x121..=0x142 => (code - 0x121 + 0x7F, 2),
            0x143 => (0xAD, 2),
            _ => (u32::from(*first), 1),
        };
        bytes.push(byte as u8);
        spelling = &spelling[length..];
    }
}
