//! How likely the model found a token.

/// Natural logarithms of the model's own probabilities, before any sampling setting or grammar.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The log-probability of the token that was drawn, or that the prompt has at this position.
    pub chosen: f32,
    /// The likeliest tokens with their log-probabilities, the best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(crate) fn new(logits: &[f32], chosen: u32, count: usize) -> Self {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        let logprob = |logit: f32| logit - largest - total.ln() as f32;
        let mut top: Vec<(u32, f32)> = Vec::new();
        for (id, &logit) in (0..).zip(logits) {
            if top.len() < count || top.last().is_some_and(|&(_, worst)| logit > worst) {
                top.insert(top.partition_point(|&(_, better)| better >= logit), (id, logit));
                top.truncate(count);
            }
        }
        let top = top.into_iter().map(|(id, logit)| (id, logprob(logit))).collect();
        Self { chosen: logprob(logits[chosen as usize]), top }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_top_is_sorted_and_normalised_with_ties_in_order() {
        let logits = [0.1_f32, 0.2, 0.5, 0.2].map(|p| p.ln() + 7.0);
        let percent = |logprob: f32| (100.0 * logprob.exp()).round() as u32;
        for (count, expected) in
            [(0, &[][..]), (2, &[(2, 50), (1, 20)]), (9, &[(2, 50), (1, 20), (3, 20), (0, 10)])]
        {
            let Logprobs { chosen, top } = Logprobs::new(&logits, 0, count);
            assert_eq!(percent(chosen), 10);
            assert_eq!(top.iter().map(|&(id, logprob)| (id, percent(logprob))).collect::<Vec<_>>(), expected);
        }
    }
}
