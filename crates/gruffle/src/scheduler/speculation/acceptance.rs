//! Measuring how often guesses are right.

/// An estimate follows about this many of the latest guesses, since a text changes between copying and inventing.
const MEMORY: f64 = 32.0;

/// The acceptance rate: a running mean that starts from a prior, and turns into a moving average.
#[derive(Clone, Copy, Debug)]
pub struct Acceptance {
    pub rate: f64,
    /// How many guesses the rate stands for.
    weight: f64,
}

impl Acceptance {
    /// An estimate that counts as much as so many guesses.
    pub fn prior(rate: f64, weight: f64) -> Self {
        Self { rate, weight }
    }

    pub fn record(&mut self, was_right: bool) {
        self.weight = MEMORY.min(self.weight + 1.0);
        self.rate += (f64::from(was_right) - self.rate) / self.weight;
    }
}
