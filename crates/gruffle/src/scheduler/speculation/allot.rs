//! Choosing how many drafts each sequence gets in a step.
//!
//! All drafts are ranked by their chance of being accepted, and the step takes so many of the best that it gives the
//! most tokens for its cost. The fuller a step already is, the less a draft adds, down to none under load.

use super::cost::StepCost;

/// Drafts must promise this much more speed than a step without them, since chances and costs are estimates.
const LEAST_GAIN: f64 = 1.05;

/// What a drafter could add to one sequence's span.
#[derive(Default)]
pub struct Offer {
    /// Each draft's chance of being accepted if those before it are.
    pub chances: Vec<f64>,
    /// What each draft costs to make and to verify, besides the shared matmuls.
    pub cost: f64,
}

/// A step before its drafts.
#[derive(Clone, Copy)]
pub struct Load {
    pub tokens: usize,
    /// What the tokens cost besides the shared matmuls.
    pub own_cost: f64,
    /// How many drafts the step's limits leave room for.
    pub room: usize,
}

/// Returns how many drafts to take of each offer, and the tokens per cost that the step then promises.
pub fn allot(offers: &[Offer], load: Load, cost: &StepCost) -> (Vec<usize>, f64) {
    let mut ranked = Vec::new();
    for (index, offer) in offers.iter().enumerate() {
        let mut survival = 1.0;
        for chance in &offer.chances {
            survival *= chance;
            ranked.push((survival, index));
        }
    }
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));

    let (mut tokens, mut own_cost) = (load.tokens as f64, load.own_cost);
    let mut best_rate = LEAST_GAIN * tokens / (cost.shared(load.tokens) + own_cost);
    let mut best_count = 0;
    for (&(survival, index), count) in ranked.iter().zip(1..=load.room) {
        tokens += survival;
        own_cost += offers[index].cost;
        let rate = tokens / (cost.shared(load.tokens + count) + own_cost);
        if rate > best_rate {
            (best_rate, best_count) = (rate, count);
        }
    }
    let mut counts = vec![0; offers.len()];
    ranked[..best_count].iter().for_each(|&(_, index)| counts[index] += 1);
    (counts, best_rate)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The drafts of each sequence, in a model whose tokens each cost `own` besides its one shared weight.
    fn counts(chances: &[f64], own: f64, room: usize) -> Vec<usize> {
        let offers =
            Vec::from_iter(chances.iter().map(|&chance| Offer { chances: vec![chance; 15], cost: own }));
        let load = Load { tokens: chances.len(), own_cost: own * chances.len() as f64, room };
        allot(&offers, load, &StepCost::of_weights(1.0)).0
    }

    #[test]
    fn the_length_follows_the_acceptance() {
        assert_eq!([0.1, 0.7, 1.0].map(|chance| counts(&[chance], 0.0, 99)[0]), [0, 3, 7]);
        assert_eq!(counts(&[1.0], 0.0, 2), [2]);
    }

    #[test]
    fn the_likeliest_drafts_get_the_room_that_the_load_leaves() {
        assert_eq!(counts(&[0.3, 0.9], 0.0, 99), [0, 2]);
        assert_eq!(counts(&[0.95; 64], 0.0, 999), [0; 64]);
    }

    #[test]
    fn work_that_tokens_do_not_share_makes_drafts_dearer() {
        assert_eq!([0.0, 1.0, 10.0].map(|own| counts(&[0.7], own, 99)[0]), [3, 0, 0]);
    }
}
