//! Drawing a token from logits: the definition that every device follows.
//!
//! The order is llama.cpp's: bias, penalties, top-k, top-p, min-p, temperature. Each filter is a threshold
//! on the logit, so tokens that tie stay or go together and no device needs to sort. The draw takes the
//! largest logit after adding Gumbel noise, which is a pure function of the key and the token.

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    /// No two adjustments of a draw name the same token.
    pub token: u32,
    /// How often the token stands in the penalty window, not counting the last input token.
    pub count: u32,
    /// Added to the logit. Minus infinity bans the token.
    pub bias: f32,
}

/// How to draw one token.
#[derive(Clone, Debug, PartialEq)]
pub struct Draw {
    /// Zero takes the largest logit, and of equal ones the first.
    pub temperature: f32,
    /// Keeps this many of the largest logits; zero keeps all.
    pub top_k: u32,
    /// Then keeps the fewest whose probabilities add up to this share of what is left.
    pub top_p: f32,
    /// Then keeps those with at least this share of the largest probability.
    pub min_p: f32,
    /// Divides a positive logit of a token in the window, and multiplies a negative one.
    pub repeat_penalty: f32,
    /// Subtracted for each time that a token stands in the window.
    pub frequency_penalty: f32,
    /// Subtracted once from a token in the window.
    pub presence_penalty: f32,
    /// Whether the window holds the span's last token too, which only the device may know.
    pub penalize_last: bool,
    /// Biases, and the rest of the penalty window.
    pub adjustments: Vec<Adjustment>,
    /// Decides the noise: see [`Draw::key`].
    pub key: u64,
}

impl Draw {
    /// Takes the likeliest token.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repeat_penalty: 1.0,
        frequency_penalty: 0.0,
        presence_penalty: 0.0,
        penalize_last: false,
        adjustments: Vec::new(),
        key: 0,
    };

    /// The key of a request's `index`th draw.
    pub fn key(seed: u64, index: usize) -> u64 {
        split_mix(split_mix(seed, 0), index as u64)
    }

    /// Draws from finite `logits`, adjusting them in place. `last` is the span's last token.
    pub fn sample(&self, logits: &mut [f32], last: u32) -> u32 {
        self.adjust(logits, last);
        if self.temperature == 0.0 {
            return first_largest(logits.iter().copied().zip(0..));
        }
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let threshold = self.threshold(logits, top);
        let kept = logits.iter().zip(0..).filter(|&(&logit, _)| logit >= threshold);
        first_largest(kept.map(|(logit, id)| ((logit - top) / self.temperature + gumbel(self.key, id), id)))
    }

    fn adjust(&self, logits: &mut [f32], last: u32) {
        let unlisted = self.penalize_last && self.adjustments.iter().all(|other| other.token != last);
        let extra = unlisted.then_some(Adjustment { token: last, count: 0, bias: 0.0 });
        for Adjustment { token, count, bias } in self.adjustments.iter().copied().chain(extra) {
            let count = count + u32::from(self.penalize_last && token == last);
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit += bias;
            if count > 0 {
                *logit =
                    if *logit > 0.0 { *logit / self.repeat_penalty } else { *logit * self.repeat_penalty };
                *logit -= count as f32 * self.frequency_penalty + self.presence_penalty;
            }
        }
    }

    /// The least logit that passes top-k, top-p and min-p.
    fn threshold(&self, logits: &[f32], top: f32) -> f32 {
        let descending = |a: &f32, b: &f32| b.total_cmp(a);
        let mut kept = logits.to_vec();
        let mut threshold = f32::MIN;
        if (1..kept.len()).contains(&(self.top_k as usize)) {
            threshold = *kept.select_nth_unstable_by(self.top_k as usize - 1, descending).1;
            kept.retain(|&logit| logit >= threshold);
        }
        if self.top_p < 1.0 {
            kept.sort_unstable_by(descending);
            let mass = |logit: &f32| f64::from(logit - top).exp();
            let mut missing = f64::from(self.top_p) * kept.iter().map(mass).sum::<f64>();
            let last = kept.iter().find(|logit| {
                missing -= mass(logit);
                missing <= 0.0
            });
            threshold = last.copied().unwrap_or(threshold);
        }
        threshold.max(top + self.min_p.ln())
    }
}

fn first_largest(scores: impl Iterator<Item = (f32, u32)>) -> u32 {
    scores.fold((f32::NEG_INFINITY, 0), |best, next| if next.0 > best.0 { next } else { best }).1
}

/// Element `index` of the SplitMix64 sequence that starts from `seed`.
pub(crate) fn split_mix(seed: u64, index: u64) -> u64 {
    let mut x = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The uniform number stays below one, and is finest near zero, where the rare winners come from.
fn gumbel(key: u64, token: u32) -> f32 {
    let uniform = (split_mix(key, token.into()) | 1) as f32 * (1.0 - f32::EPSILON) / u64::MAX as f32;
    -(-(-uniform).ln_1p()).ln()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suite::compare::distribution;

    fn plain() -> Draw {
        Draw { temperature: 1.0, ..Draw::GREEDY }
    }

    const MASSES: [f64; 6] = [0.1, 0.4, 0.05, 0.25, 0.1, 0.1];

    /// Draws from the logarithms of [`MASSES`], and expects tokens in proportion to `expected`.
    #[track_caller]
    fn assert_draws(draw: Draw, expected: [f64; 6]) {
        let tokens = (0..40_000).map(|index| {
            let mut logits = MASSES.map(|mass| mass.ln() as f32 + 3.0);
            Draw { key: Draw::key(1, index), ..draw.clone() }.sample(&mut logits, 0)
        });
        let total: f64 = expected.iter().sum();
        distribution(tokens, &expected.map(|mass| mass / total)).unwrap();
    }

    #[test]
    fn draws_follow_the_softmax_at_each_temperature() {
        assert_draws(plain(), MASSES);
        assert_draws(Draw { temperature: 0.5, ..plain() }, MASSES.map(|mass| mass * mass));
        assert_draws(Draw { temperature: 2.0, ..plain() }, MASSES.map(f64::sqrt));
    }

    #[test]
    fn each_filter_keeps_its_tokens_and_ties_stay_together() {
        let (best, two) = ([0.0, 1.0, 0.0, 0.0, 0.0, 0.0], [0.0, 0.4, 0.0, 0.25, 0.0, 0.0]);
        let with_ties = [0.1, 0.4, 0.0, 0.25, 0.1, 0.1];
        for (top_k, expected) in [(1, best), (2, two), (3, with_ties), (6, MASSES), (2000, MASSES)] {
            assert_draws(Draw { top_k, ..plain() }, expected);
        }
        for (top_p, expected) in [(0.0, best), (0.39, best), (0.41, two), (0.66, with_ties), (0.96, MASSES)] {
            assert_draws(Draw { top_p, ..plain() }, expected);
        }
        for (min_p, expected) in [(1.0, best), (0.6, two), (0.2, with_ties), (0.1, MASSES)] {
            assert_draws(Draw { min_p, ..plain() }, expected);
        }
    }

    #[test]
    fn top_p_counts_what_top_k_left_and_ignores_the_temperature() {
        assert_draws(Draw { top_k: 2, top_p: 0.6, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
        assert_draws(Draw { top_p: 0.5, temperature: 0.5, ..plain() }, [0.0, 0.16, 0.0, 0.0625, 0.0, 0.0]);
    }

    #[test]
    fn a_bias_scales_or_bans_a_token() {
        let adjust = |token, bias| Adjustment { token, count: 0, bias };
        let adjustments = vec![adjust(1, f32::NEG_INFINITY), adjust(2, 4_f32.ln())];
        assert_draws(Draw { adjustments, ..plain() }, [0.1, 0.0, 0.2, 0.25, 0.1, 0.1]);
    }

    #[test]
    fn greedy_takes_the_first_of_the_largest() {
        assert_eq!(Draw::GREEDY.sample(&mut [-3.0, -1.0, -2.0, -1.0], 0), 1);
    }

    #[test]
    fn penalties_follow_the_bias_and_count_the_last_token_once() {
        let adjust = |token, count, bias| Adjustment { token, count, bias };
        let adjusted = |penalize_last, last| {
            let mut logits = [8.0, -8.0, 8.0, 8.0];
            let adjustments = vec![adjust(0, 2, 4.0), adjust(1, 1, 0.0), adjust(2, 0, 1.0)];
            let penalties =
                Draw { repeat_penalty: 2.0, frequency_penalty: 1.0, presence_penalty: 0.5, ..plain() };
            Draw { adjustments, penalize_last, ..penalties }.sample(&mut logits, last);
            logits
        };
        assert_eq!(adjusted(false, 3), [3.5, -17.5, 9.0, 8.0]);
        assert_eq!(adjusted(true, 3), [3.5, -17.5, 9.0, 2.5]);
        assert_eq!(adjusted(true, 0), [2.5, -17.5, 9.0, 8.0]);
    }

    #[test]
    fn keys_differ_between_seeds_and_draws() {
        let keys = (0..100).flat_map(|seed| (0..100).map(move |index| Draw::key(seed, index)));
        assert_eq!(keys.collect::<std::collections::HashSet<_>>().len(), 10_000);
    }
}
