//! Perplexity and KL divergence, from rows of logits.

use std::fmt;

/// Log-probabilities this far below the top are not stored, and those this far below zero are not compared.
pub const LOG_PROBABILITY_RANGE: f32 = 16.0;

/// A row of logits with its softmax normalizer.
pub struct Distribution<'a> {
    pub logits: &'a [f32],
    /// The first token with the largest logit.
    pub top: usize,
    /// The logarithm of the sum of the logits' exponentials.
    pub log_sum_exp: f64,
}

/// How one distribution differs from the base file's.
pub struct Distance {
    divergence: f64,
    same_top: bool,
}

impl<'a> Distribution<'a> {
    pub fn new(logits: &'a [f32]) -> Self {
        let top = first_largest(logits.iter().copied());
        let total: f64 = logits.iter().map(|logit| f64::from((logit - logits[top]).exp())).sum();
        Self { logits, top, log_sum_exp: f64::from(logits[top]) + total.ln() }
    }

    /// The Kullback-Leibler divergence of this distribution from the base's log-probabilities.
    pub fn distance_from(&self, base: impl Iterator<Item = f32> + Clone) -> Distance {
        let terms = base.clone().zip(self.logits).filter(|&(log_p, _)| log_p > -LOG_PROBABILITY_RANGE).map(
            |(log_p, &logit)| {
                f64::from(log_p.exp()) * (f64::from(log_p) - f64::from(logit) + self.log_sum_exp)
            },
        );
        Distance { divergence: terms.sum(), same_top: first_largest(base) == self.top }
    }
}

fn first_largest(values: impl Iterator<Item = f32>) -> usize {
    values.enumerate().fold((0, f32::MIN), |best, next| if next.1 > best.1 { next } else { best }).0
}

/// A running mean, with its standard error.
#[derive(Default)]
struct Mean {
    count: usize,
    sum: f64,
    squares: f64,
}

impl Mean {
    fn add(&mut self, value: f64) {
        self.count += 1;
        self.sum += value;
        self.squares += value * value;
    }

    fn value(&self) -> f64 {
        self.sum / self.count as f64
    }

    fn error(&self) -> f64 {
        let variance = (self.squares / self.count as f64 - self.value().powi(2)).max(0.0);
        (variance / self.count.saturating_sub(1).max(1) as f64).sqrt()
    }
}

#[derive(Default)]
pub struct Totals {
    negative_log_likelihood: Mean,
    divergence: Mean,
    same_top: Mean,
}

impl Totals {
    pub fn add_prediction(&mut self, row: &Distribution, target: u32) {
        self.negative_log_likelihood.add(row.log_sum_exp - f64::from(row.logits[target as usize]));
    }

    pub fn add_distance(&mut self, distance: Distance) {
        self.divergence.add(distance.divergence);
        self.same_top.add(f64::from(distance.same_top));
    }

    pub fn summary(&self) -> Summary {
        let ppl = self.negative_log_likelihood.value().exp();
        let comparison = (self.divergence.count > 0).then(|| Comparison {
            mean_kld: self.divergence.value(),
            mean_kld_error: self.divergence.error(),
            same_top: self.same_top.value(),
        });
        Summary {
            ppl,
            ppl_error: ppl * self.negative_log_likelihood.error(),
            tokens: self.negative_log_likelihood.count,
            comparison,
        }
    }
}

#[derive(serde::Serialize)]
pub struct Summary {
    pub ppl: f64,
    ppl_error: f64,
    /// The number of positions that were scored.
    tokens: usize,
    #[serde(flatten)]
    comparison: Option<Comparison>,
}

#[derive(serde::Serialize)]
struct Comparison {
    mean_kld: f64,
    mean_kld_error: f64,
    same_top: f64,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PPL = {:.4} +/- {:.5} over {} tokens", self.ppl, self.ppl_error, self.tokens)?;
        if let Some(Comparison { mean_kld, mean_kld_error, same_top }) = self.comparison {
            write!(f, "\nMean KLD = {mean_kld:.6} +/- {mean_kld_error:.6}")?;
            write!(f, "\nSame top token = {:.2}%", 100.0 * same_top)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn perplexity_and_divergence_follow_their_definitions() {
        let logits = [0.25_f32, 0.75].map(|p| p.ln() + 40.0);
        let (row, mut totals) = (Distribution::new(&logits), Totals::default());
        totals.add_prediction(&row, 0);
        totals.add_distance(row.distance_from([0.5_f32.ln(); 2].into_iter()));
        let Summary { ppl, comparison: Some(comparison), .. } = totals.summary() else {
            panic!("no comparison")
        };
        assert!((ppl - 4.0).abs() < 1e-4, "{ppl}");
        assert!((comparison.mean_kld - 0.5 * (4.0_f64 / 3.0).ln()).abs() < 1e-5);
        assert_eq!(comparison.same_top, 0.0);
    }
}
