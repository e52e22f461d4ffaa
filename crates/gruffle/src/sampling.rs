//! How a request's tokens are chosen.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use gruffle_core::{Adjustment, Draw};

use crate::{Error, Grammar, Logprobs, Result};

/// How tokens are drawn. The defaults and the order are llama.cpp's: bias, penalties, top-k, top-p, min-p,
/// temperature.
///
/// ```
/// let mut sampling = gruffle::Sampling::default();
/// sampling.temperature = 0.3;
/// sampling.seed = Some(7);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 takes the likeliest token. Default 0.8.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all. Default 40.
    pub top_k: u32,
    /// Keeps the fewest tokens whose probabilities add up to this. Default 0.95.
    pub top_p: f32,
    /// Keeps tokens with at least this share of the largest probability. Default 0.05.
    pub min_p: f32,
    /// Divides a recent token's positive logit and multiplies its negative one. Default 1.
    pub repeat_penalty: f32,
    /// Subtracted from a recent token's logit for each time that it occurs. Default 0.
    pub frequency_penalty: f32,
    /// Subtracted once from a recent token's logit. Default 0.
    pub presence_penalty: f32,
    /// How many of the last tokens, of prompt and reply, count as recent. Default 64.
    pub penalty_window: usize,
    /// Added to these tokens' logits. Minus infinity bans a token.
    pub bias: BTreeMap<u32, f32>,
    /// Makes the draws repeatable. Without one, each request gets a fresh seed.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, ..Self::greedy() }
    }
}

impl Sampling {
    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            penalty_window: 64,
            bias: BTreeMap::new(),
            seed: None,
        }
    }

    /// Checks that each setting is within its range.
    pub fn check(&self) -> Result<()> {
        let demand = |name: &str, value: f32, within: bool, range: &str| match within && value.is_finite() {
            true => Ok(()),
            false => Err(Error::Invalid(format!("{name} must be {range}, not {value}"))),
        };
        demand("the temperature", self.temperature, self.temperature >= 0.0, "0 or more")?;
        demand("top-p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1")?;
        demand("min-p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1")?;
        demand("the repeat penalty", self.repeat_penalty, self.repeat_penalty > 0.0, "above 0")?;
        demand("the frequency penalty", self.frequency_penalty, true, "a finite number")?;
        demand("the presence penalty", self.presence_penalty, true, "a finite number")?;
        let mut biases = self.bias.values().filter(|&&bias| bias != f32::NEG_INFINITY);
        biases.try_for_each(|&bias| demand("a logit bias", bias, true, "finite or minus infinity"))
    }

    fn penalizes(&self) -> bool {
        let neutral = (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) == (1.0, 0.0, 0.0);
        !neutral && self.penalty_window > 0
    }
}

/// One request's settings, with its seed decided.
pub(crate) struct Sampler {
    settings: Sampling,
    seed: u64,
    pub grammar: Option<Grammar>,
    /// How many of the likeliest tokens to report with each.
    pub logprobs: Option<usize>,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        let seed = settings.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Self { settings, seed, grammar: None, logprobs: None }
    }

    /// Whether the draws take more than a device can do.
    pub fn needs_logits(&self) -> bool {
        self.grammar.is_some() || self.logprobs.is_some()
    }

    /// Makes a draw on the host. None if the grammar cannot go on.
    pub fn sample(&mut self, draw: &Draw, logits: &mut [f32], last: u32) -> Option<(u32, Option<Logprobs>)> {
        let unadjusted = self.logprobs.map(|count| (logits.to_vec(), count));
        let token = match &mut self.grammar {
            Some(grammar) => grammar
                .advance(logits, |logits| draw.sample(logits, last))
                // If the biases ban all that the grammar allows, the draw gives a banned token.
                .filter(|&token| logits[token as usize] != f32::NEG_INFINITY)?,
            None => draw.sample(logits, last),
        };
        Some((token, unadjusted.map(|(logits, count)| Logprobs::new(&logits, token, count))))
    }

    /// The request's `index`th draw. `history` lacks the last input token, which only the device may know.
    pub fn draw(&self, index: usize, history: &[u32]) -> Draw {
        let settings = &self.settings;
        let window = if settings.penalizes() { settings.penalty_window - 1 } else { 0 };
        let recent =
            history.iter().rev().take(window).map(|&token| Adjustment { token, count: 1, bias: 0.0 });
        let biased = settings.bias.iter().map(|(&token, &bias)| Adjustment { token, count: 0, bias });
        let mut adjustments: Vec<_> = recent.chain(biased).collect();
        adjustments.sort_unstable_by_key(|adjustment| adjustment.token);
        adjustments.dedup_by(|next, kept| {
            let same = next.token == kept.token;
            if same {
                kept.count += next.count;
                kept.bias += next.bias;
            }
            same
        });
        Draw {
            temperature: settings.temperature,
            top_k: settings.top_k,
            top_p: settings.top_p,
            min_p: settings.min_p,
            repeat_penalty: settings.repeat_penalty,
            frequency_penalty: settings.frequency_penalty,
            presence_penalty: settings.presence_penalty,
            penalize_last: settings.penalizes(),
            adjustments,
            key: Draw::key(self.seed, index),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_and_the_biases_merge_into_one_adjustment_for_each_token() {
        let bias = BTreeMap::from([(3, -1.0), (9, 2.0)]);
        let settings = Sampling { repeat_penalty: 1.1, penalty_window: 4, bias, ..Sampling::default() };
        let draw = Sampler::new(settings).draw(0, &[7, 3, 5, 3]);
        let listed: Vec<_> = draw.adjustments.iter().map(|it| (it.token, it.count, it.bias)).collect();
        assert_eq!(listed, [(3, 2, -1.0), (5, 1, 0.0), (9, 0, 2.0)]);
        assert!(draw.penalize_last);
    }

    #[test]
    fn without_penalties_the_history_costs_nothing() {
        let draw = Sampler::new(Sampling::default()).draw(0, &[1, 2, 3]);
        assert!(draw.adjustments.is_empty() && !draw.penalize_last);
    }

    #[test]
    fn only_a_given_seed_repeats() {
        let key = |seed| Sampler::new(Sampling { seed, ..Sampling::default() }).draw(0, &[]).key;
        assert_eq!(key(Some(1)), key(Some(1)));
        assert_ne!(key(None), key(None));
    }

    #[test]
    fn settings_out_of_range_are_named() {
        let good = Sampling::default;
        for (settings, cause) in [
            (Sampling { temperature: f32::NAN, ..good() }, "temperature"),
            (Sampling { top_p: 1.5, ..good() }, "top-p"),
            (Sampling { min_p: -0.1, ..good() }, "min-p"),
            (Sampling { repeat_penalty: 0.0, ..good() }, "repeat"),
            (Sampling { bias: [(1, f32::INFINITY)].into(), ..good() }, "bias"),
        ] {
            assert!(settings.check().unwrap_err().to_string().contains(cause));
        }
    }
}
