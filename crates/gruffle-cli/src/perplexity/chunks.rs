//! A text as chunks that each start from an empty cache. Only a chunk's second half is scored, so that every
//! prediction has some context.

use anyhow::{Result, ensure};
use gruffle::Engine;
use rayon::prelude::*;
use tracing::info;

use super::score::{Distribution, Summary, Totals};

pub struct Chunks {
    /// Whole chunks, one after another.
    pub tokens: Vec<u32>,
    pub length: usize,
}

impl Chunks {
    /// Cuts a text into chunks, and drops the tokens after the last whole chunk.
    pub fn cut(mut tokens: Vec<u32>, length: usize) -> Result<Self> {
        ensure!(length >= 3, "a chunk of {length} tokens has no position to score: it needs at least 3");
        let count = tokens.len();
        ensure!(
            count >= length,
            "the text has {count} tokens, but one chunk needs {length}: lower it with -c"
        );
        tokens.truncate(count - count % length);
        Ok(Self { tokens, length })
    }

    pub fn at_most(mut self, count: usize) -> Self {
        self.tokens.truncate(count.saturating_mul(self.length));
        self
    }

    pub fn count(&self) -> usize {
        self.tokens.len() / self.length
    }

    /// The number of positions scored in each chunk: from the middle to the last but one.
    pub fn scored(length: usize) -> usize {
        length - 1 - length / 2
    }

    /// Scores every chunk, and shows `visit` the distributions in order.
    pub fn score(
        &self,
        engine: &mut Engine,
        mut visit: impl FnMut(&[Distribution], &mut Totals) -> Result<()>,
    ) -> Result<Summary> {
        let tokenizer = engine.tokenizer();
        let vocabulary = tokenizer.vocabulary_size();
        let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
        let first = self.length / 2;
        let mut totals = Totals::default();
        for (index, chunk) in self.tokens.chunks(self.length).enumerate() {
            let mut inputs = chunk[..self.length - 1].to_vec();
            inputs[0] = bos.unwrap_or(inputs[0]);
            let mut targets = chunk[first + 1..].iter();
            engine.score(&inputs, first, |logits| {
                let rows: Vec<_> = logits.par_chunks(vocabulary).map(Distribution::new).collect();
                rows.iter().zip(&mut targets).for_each(|(row, &target)| totals.add_prediction(row, target));
                visit(&rows, &mut totals)
            })?;
            info!("chunk {} of {}: perplexity {:.4}", index + 1, self.count(), totals.summary().ppl);
        }
        Ok(totals.summary())
    }
}
