//! How a drafter whose guesses cost something has fared with one sequence.

use std::mem;

use super::acceptance::Acceptance;

const PRIOR_RATE: f64 = 0.7;
const PRIOR_WEIGHT: f64 = 2.0;
/// Only drafting measures acceptance, so after this many tokens without it a drafter tries again. Each wait doubles
/// the next, until a draft is accepted.
const FIRST_WAIT: usize = 32;

pub struct TrackRecord {
    /// The last draft, until it has been compared with what followed.
    guess: Vec<u32>,
    /// The length of the sequence at the last draft.
    guessed_at: usize,
    acceptance: Acceptance,
    /// The length of the sequence at which the drafter tries again, and the wait that comes after that.
    retry_at: usize,
    wait: usize,
    has_failed: bool,
}

impl Default for TrackRecord {
    fn default() -> Self {
        let acceptance = Acceptance::prior(PRIOR_RATE, PRIOR_WEIGHT);
        Self {
            guess: Vec::new(),
            guessed_at: 0,
            acceptance,
            retry_at: usize::MAX,
            wait: FIRST_WAIT,
            has_failed: false,
        }
    }
}

impl TrackRecord {
    /// Notes a draft for a sequence of this length.
    pub fn guessed(&mut self, length: usize, guess: &[u32]) {
        self.guess = guess.to_vec();
        self.guessed_at = length;
        self.retry_at = length + self.wait;
    }

    /// Ends all drafting for the sequence.
    pub fn fail(&mut self) {
        self.has_failed = true;
    }

    /// Compares the last draft with the tokens that have come since. Returns how many of its tokens were right, not
    /// counting its last.
    pub fn learn(&mut self, tokens: &[u32]) -> usize {
        let (guess, came) = (mem::take(&mut self.guess), &tokens[self.guessed_at..]);
        let right = guess.iter().zip(came).take_while(|(guess, came)| guess == came).count();
        for index in 0..guess.len().min(came.len()).min(right + 1) {
            self.acceptance.record(index < right);
        }
        if right > 0 {
            self.wait = FIRST_WAIT;
        }
        if tokens.len() >= self.retry_at {
            self.acceptance = Acceptance::prior(PRIOR_RATE, 1.0);
            self.retry_at = usize::MAX;
            self.wait *= 2;
        }
        right.min(guess.len().saturating_sub(1))
    }

    /// The chance of each of so many drafts.
    pub fn chances(&self, most: usize) -> Vec<f64> {
        vec![self.acceptance.rate; if self.has_failed { 0 } else { most }]
    }
}
