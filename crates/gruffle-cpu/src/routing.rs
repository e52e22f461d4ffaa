//! MoE routing: choosing a token's top-k experts, and combining their results.

use gruffle_core::{Experts, Scoring};

use crate::simd::{Simd, vectorised};

/// Writes the chosen experts' numbers, and then their shares.
pub fn route(
    logits: &[f32],
    [bias, gain]: [&[f32]; 2],
    scoring: Scoring,
    experts: Experts,
    result: &mut [f32],
) {
    let logits = &logits[..experts.count];
    // In f64, a sigmoid neither rounds to one nor to zero for any logit that a model gives.
    let score = |logit: f64| if scoring == Scoring::Softmax { logit } else { 1.0 / (1.0 + (-logit).exp()) };
    let scores = Vec::from_iter(logits.iter().map(|&logit| score(logit.into())));
    let rank = |expert: usize| scores[expert] + f64::from(bias[expert]);
    // Adding zero makes both zeros equal.
    let best_first = |&a: &usize, &b: &usize| (rank(b) + 0.0).total_cmp(&(rank(a) + 0.0)).then(a.cmp(&b));
    let mut chosen = Vec::from_iter(0..experts.count);
    chosen.select_nth_unstable_by(experts.chosen - 1, best_first);
    chosen.truncate(experts.chosen);
    chosen.sort_unstable_by(best_first);

    let top = chosen.iter().map(|&expert| scores[expert]).fold(f64::MIN, f64::max);
    let share = |expert: usize| {
        if scoring == Scoring::Softmax { (scores[expert] - top).exp() } else { scores[expert] }
    };
    let total = match scoring {
        _ if !logits.iter().all(|logit| logit.is_finite()) => f64::NAN,
        Scoring::Sigmoid => 1.0,
        Scoring::Softmax | Scoring::NormalisedSigmoid => chosen.iter().map(|&expert| share(expert)).sum(),
    };
    result.fill(0.0);
    for (place, &expert) in chosen.iter().enumerate() {
        result[place] = expert as f32;
        result[experts.chosen + place] = gain[expert] * (share(expert) / total) as f32;
    }
}

/// Sums the parts of `x`, which comes without its padding, each times its share.
pub fn combine<S: Simd>(simd: S, x: &[f32], shares: &[f32], result: &mut [f32]) {
    vectorised!(simd, {
        result.fill(0.0);
        for (part, share) in x.chunks(x.len() / shares.len()).zip(shares) {
            for (result, x) in result.iter_mut().zip(part) {
                *result += share * x;
            }
        }
    })
}

/// Multiplies each part of `x`, which comes without its padding, by its expert's factor.
pub fn scale<S: Simd>(simd: S, x: &[f32], route: &[f32], factors: &[f32], result: &mut [f32]) {
    vectorised!(simd, {
        let width = x.len() / (route.len() / 2);
        result[x.len()..].fill(0.0);
        for ((results, part), &expert) in result.chunks_mut(width).zip(x.chunks(width)).zip(route) {
            let factor = factors[expert as usize];
            for (result, x) in results.iter_mut().zip(part) {
                *result = factor * x;
            }
        }
    })
}
