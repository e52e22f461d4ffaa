//! A vocabulary's list of merges, as a rank for each place at which a token can be joined.

use std::num::NonZeroU32;

use super::error::{Result, TokenizerError};
use super::pieces::Index;

/// For each byte of each token, the rank of the merge whose second half starts there.
pub(super) struct MergeRanks(Vec<Option<NonZeroU32>>);

impl MergeRanks {
    /// Ranks the merges in their order. `write` appends the bytes that one side of a merge stands for.
    pub fn new(index: &Index, merges: &[&[u8]], write: impl Fn(&[u8], &mut Vec<u8>)) -> Result<Self> {
        let mut ranks = vec![None; index.keys.total_bytes()];
        let mut merged = Vec::new();
        let mut useless = 0;
        for (rank, merge) in (1..).zip(merges) {
            let space = merge.iter().position(|&byte| byte == b' ');
            let Some(space) = space.filter(|&space| space > 0 && space + 1 < merge.len()) else {
                let merge = String::from_utf8_lossy(merge);
                return Err(TokenizerError::Damaged(format!("the merge {merge:?} is not a pair of tokens")));
            };
            merged.clear();
            write(&merge[..space], &mut merged);
            let seam = merged.len();
            write(&merge[space + 1..], &mut merged);
            match index.get(&merged) {
                Some(id) => {
                    let entry = &mut ranks[index.keys.start(id) + seam];
                    *entry = entry.or(NonZeroU32::new(rank));
                }
                None => useless += 1,
            }
        }
        if useless > 0 {
            tracing::warn!("{useless} of the vocabulary's merges make no token, and are ignored");
        }
        Ok(Self(ranks))
    }

    /// The rank of two neighbours, the first of which is `seam` bytes long.
    pub fn get(&self, index: &Index, pair: &[u8], seam: usize) -> Option<u32> {
        self.0[index.keys.start(index.get(pair)?) + seam].map(u32::from)
    }
}
