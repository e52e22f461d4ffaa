//! Asking the drafters, before each step, for the drafts that pay.

use std::collections::BTreeMap;

use gruffle_core::Limits;

use super::allot::{Load, Offer, allot};
use super::cost::StepCost;
use super::drafter::Drafter;
use crate::scheduler::event::RequestId;
use crate::scheduler::sequence::Sequence;

/// The guesses that end a span.
#[derive(Default)]
pub struct Draft {
    pub tokens: Vec<u32>,
    /// How many of them a benchmark keeps, whatever the model draws.
    pub kept: Option<usize>,
}

impl Draft {
    /// Whether the draft at `index` is accepted, given the token drawn for its position. A benchmark's replaces it.
    pub fn judge(&self, index: usize, drawn: &mut u32) -> bool {
        match (self.tokens.get(index), self.kept) {
            (Some(&draft), Some(kept)) if index < kept => {
                *drawn = draft;
                true
            }
            (Some(draft), None) => draft == drawn,
            _ => false,
        }
    }
}

/// A benchmark's acceptance, which is set and not measured.
struct SetAcceptance {
    drafts_per_round: f64,
    /// The fraction of a draft that earlier rounds were due and did not keep.
    owed: f64,
}

impl SetAcceptance {
    fn next(&mut self) -> usize {
        let due = self.owed + self.drafts_per_round;
        self.owed = due.fract();
        due as usize
    }
}

pub struct Speculator {
    drafters: Vec<Box<dyn Drafter>>,
    cost: StepCost,
    set_acceptance: Option<SetAcceptance>,
}

impl Speculator {
    /// There must be a drafter. With `tokens_per_round`, the last one always drafts all that it may, and each round
    /// keeps so many tokens on average, the verified one included. The text is then not the model's.
    pub fn new(drafters: Vec<Box<dyn Drafter>>, cost: StepCost, tokens_per_round: Option<f64>) -> Self {
        let set = |tokens| SetAcceptance { drafts_per_round: tokens - 1.0, owed: 0.0 };
        Self { drafters, cost, set_acceptance: tokens_per_round.map(set) }
    }

    /// Takes every draft that there is room for.
    #[cfg(test)]
    pub fn into_eager(self) -> Self {
        Self { cost: StepCost::flat(), ..self }
    }

    /// Drafts for the next step of the running sequences, within the room that their other tokens leave.
    pub fn propose(&mut self, running: &[Sequence], limits: &Limits) -> BTreeMap<RequestId, Draft> {
        let is_running = |id| running.binary_search_by_key(&id, |sequence| sequence.id).is_ok();
        self.drafters.iter_mut().for_each(|drafter| drafter.retain(&is_running));
        let load = self.load(running, limits);
        let wishes = running.iter().map(|sequence| (sequence, sequence.room_for_drafts().min(limits.drafts)));
        let wishes = Vec::from_iter(wishes.filter(|&(_, most)| most > 0 && load.room > 0));
        let (chosen, offers): (Vec<_>, Vec<_>) =
            wishes.iter().map(|&(sequence, most)| self.best_offer(sequence, most, load)).unzip();
        let counts = match self.set_acceptance {
            Some(_) => wishes.iter().map(|&(_, most)| most.min(load.room / wishes.len())).collect(),
            None => allot(&offers, load, &self.cost).0,
        };

        let mut drafts = BTreeMap::new();
        for (index, drafter) in self.drafters.iter_mut().enumerate() {
            let its_own = (0..wishes.len()).filter(|&wish| chosen[wish] == index && counts[wish] > 0);
            let orders = Vec::from_iter(its_own.map(|wish| (wishes[wish].0, counts[wish])));
            for (mut tokens, (sequence, count)) in drafter.draft(&orders).into_iter().zip(orders) {
                let kept = self.set_acceptance.as_mut().map(SetAcceptance::next);
                if kept.is_some() {
                    // A lookup finds nothing in random text, and the step must still have its size.
                    tokens.resize(count, sequence.tokens[0]);
                }
                drafts.insert(sequence.id, Draft { tokens, kept });
            }
        }
        drafts
    }

    fn load(&self, running: &[Sequence], limits: &Limits) -> Load {
        let tokens = running.iter().map(Sequence::backlog).sum::<usize>().min(limits.tokens);
        let own_cost = |sequence: &Sequence| sequence.backlog() as f64 * self.cost.own(sequence.submitted);
        let room = (limits.tokens - tokens).min(limits.outputs.saturating_sub(running.len()));
        Load { tokens, own_cost: running.iter().map(own_cost).sum(), room }
    }

    /// The index of the drafter that promises a sequence the most, with its offer.
    fn best_offer(&mut self, sequence: &Sequence, most: usize, load: Load) -> (usize, Offer) {
        let positions = sequence.tokens.len();
        let mut best = (f64::MIN, 0, Offer::default());
        for (index, drafter) in self.drafters.iter_mut().enumerate() {
            let cost = drafter.cost(positions) + self.cost.own(positions);
            let offer = Offer { chances: drafter.offer(sequence, most), cost };
            let (_, rate) = allot(std::slice::from_ref(&offer), load, &self.cost);
            if rate > best.0 || self.set_acceptance.is_some() {
                best = (rate, index, offer);
            }
        }
        (best.1, best.2)
    }
}
