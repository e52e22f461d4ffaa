//! One timed test.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Instant;

use anyhow::Result;
use gruffle::unstable::expert_hits;
use gruffle::{Engine, Request, Sampling};
use gruffle_core::PAGE_TOKENS;

/// A prefill test, whose `n_gen` is 0, or a decode test, whose `n_prompt` is 0. The names are llama-bench's.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Test {
    pub n_prompt: usize,
    pub n_gen: usize,
    pub n_depth: usize,
    pub n_parallel: usize,
    /// The tokens that each round of speculation is set to keep.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec_accept: Option<f64>,
}

impl Test {
    /// The length of each sequence when the test ends.
    pub fn context(&self) -> usize {
        self.n_depth + self.n_prompt + self.n_gen
    }

    pub fn cache_tokens(&self) -> usize {
        self.context().next_multiple_of(PAGE_TOKENS).saturating_mul(self.n_parallel)
    }

    /// Runs the test once. Returns tokens a second over all sequences, from submitting ids until the last token is on the
    /// host, and the hit rate of any cache of experts in that time.
    pub fn measure(&self, engine: &mut Engine) -> Result<(f64, Option<f64>)> {
        let vocabulary = engine.tokenizer().vocabulary_size();
        let requests: Vec<_> =
            (0..self.n_parallel).map(|sequence| self.request(sequence, vocabulary)).collect();
        let mut start = Instant::now();
        for request in requests {
            engine.submit(request)?;
        }
        if self.n_depth > 0 {
            gruffle::unstable::prefill(engine, self.n_depth)?;
            start = Instant::now();
        }
        let hits_before = expert_hits(engine);
        while !engine.is_idle() {
            if let Some(cause) = engine.step()?.into_iter().find_map(|update| update.failure) {
                anyhow::bail!(cause);
            }
        }
        let speed = ((self.n_prompt + self.n_gen) * self.n_parallel) as f64 / start.elapsed().as_secs_f64();
        let hit_rate = hits_before.zip(expert_hits(engine)).map(|(before, after)| {
            let hits = after.hits - before.hits;
            hits as f64 / (hits + after.misses - before.misses).max(1) as f64
        });
        Ok((speed, hit_rate))
    }

    /// A request with a random prompt. A prefill test samples one token, and a decode test starts from one.
    fn request(&self, sequence: usize, vocabulary: usize) -> Request {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let random_token = |position| (hasher.hash_one((sequence, position)) % vocabulary as u64) as u32;
        let prompt: Vec<_> = (0..self.n_depth + self.n_prompt.max(1)).map(random_token).collect();
        Request::tokens(prompt)
            .sampling(Sampling::greedy())
            .max_tokens(self.n_gen.max(1))
            .ignore_end_tokens(true)
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut name =
            if self.n_gen == 0 { format!("pp{}", self.n_prompt) } else { format!("tg{}", self.n_gen) };
        if self.n_parallel > 1 {
            name += &format!(" x{}", self.n_parallel);
        }
        if self.n_depth > 0 {
            name += &format!(" @ d{}", self.n_depth);
        }
        if let Some(kept) = self.spec_accept {
            name += &format!(", set to keep {kept}");
        }
        f.pad(&name)
    }
}
