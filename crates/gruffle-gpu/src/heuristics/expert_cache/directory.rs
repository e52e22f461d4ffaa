//! Which expert is in which slot, and the policy that changes that: least frequently used, with counts that decay.
//!
//! Nothing here depends on time, so the same requests always meet the same cache.

use std::ops::Range;

use gruffle_core::{ExpertHits, Experts};

/// The tokens over which an expert's uses decay.
const WINDOW_TOKENS: f32 = 192.0;
/// At first all experts count as equally used by so many tokens.
const PRIOR_TOKENS: f32 = 8.0;
/// An expert replaces another only if it has so many times its uses, and this many more. Less would be noise, and an
/// upload takes as much of the host's memory bandwidth as a miss does.
const USES_FACTOR: f32 = 2.0;
const USES_MARGIN: f32 = 2.0;
/// An expert is prefetched if the CPU is likely to take so many times longer for it than its upload does.
const PREFETCH_FACTOR: f64 = 3.0;
/// An expert that is likely to get so many tokens will hardly get none.
const SURELY_USED_TOKENS: f64 = 3.0;
/// One in so many of the surely used experts is always prefetched, so that the bus does not rest between two mixtures.
const PREFETCH_PARTS: usize = 3;

/// The seconds that one expert takes.
#[derive(Clone, Copy, Debug)]
pub struct ExpertCosts {
    pub upload: f64,
    /// The CPU reads the expert once, and meanwhile multiplies by it for each token.
    pub read: f64,
    pub multiply: f64,
    /// The bus carries each token's result from the CPU.
    pub return_row: f64,
}

impl ExpertCosts {
    fn on_cpu(self, tokens: f64) -> f64 {
        self.read.max(tokens * self.multiply)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MixtureShape {
    pub pool: usize,
    pub experts: Experts,
    pub expert_bytes: usize,
    pub costs: ExpertCosts,
}

/// A slot that has been emptied for an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Admission {
    pub mixture: usize,
    pub expert: usize,
    pub slot: u32,
}

/// An expert is known by its entry, which is its index in the table.
pub struct Directory {
    mixtures: Vec<MixtureShape>,
    stride: usize,
    /// Each entry's slot in its pool, or zero.
    table: Vec<u32>,
    /// The decayed uses of each entry, and the decayed tokens of each mixture.
    uses: Vec<f32>,
    tokens: Vec<f32>,
    /// The entries that were prefetched for a mixture which has yet to run.
    prefetched: Vec<usize>,
}

impl Directory {
    /// An empty directory, whose table has `stride` entries for each mixture.
    pub fn new(mixtures: Vec<MixtureShape>, stride: usize) -> Self {
        let prior = |it: &MixtureShape| PRIOR_TOKENS * it.experts.chosen as f32 / it.experts.count as f32;
        Self {
            table: vec![0; mixtures.len() * stride],
            uses: mixtures.iter().flat_map(|it| vec![prior(it); stride]).collect(),
            tokens: vec![PRIOR_TOKENS; mixtures.len()],
            prefetched: Vec::new(),
            mixtures,
            stride,
        }
    }

    pub fn table(&self) -> &[u32] {
        &self.table
    }

    pub fn experts(&self, mixture: usize) -> Experts {
        self.mixtures[mixture].experts
    }

    /// Deals the slots of empty pools of these sizes evenly to their mixtures.
    pub fn first_admissions(&self, pools: &[usize]) -> Vec<Admission> {
        let of_pool = |(pool, &slots): (usize, &usize)| {
            let mut entries = Vec::from_iter(self.entries_of_pool(pool));
            entries.sort_by_key(|entry| entry % self.stride);
            entries.into_iter().zip(1..=slots as u32).map(|(entry, slot)| self.admission(entry, slot))
        };
        pools.iter().enumerate().flat_map(of_pool).collect()
    }

    /// Enters experts in the table, which no kernel may then read until they have arrived.
    pub fn commit(&mut self, admissions: &[Admission]) {
        admissions.iter().for_each(|it| self.table[it.mixture * self.stride + it.expert] = it.slot);
    }

    /// Counts one step's uses of a mixture's experts.
    pub fn count(&mut self, mixture: usize, counts: &[u32]) {
        let tokens = counts.iter().sum::<u32>() as f32 / self.mixtures[mixture].experts.chosen as f32;
        let kept = WINDOW_TOKENS / (WINDOW_TOKENS + tokens);
        self.tokens[mixture] = (self.tokens[mixture] + tokens) * kept;
        let entries = self.entries(mixture);
        for (uses, &count) in self.uses[entries].iter_mut().zip(counts) {
            // The floor keeps an unused expert's count from becoming subnormal, which is slow.
            *uses = ((*uses + count as f32) * kept).max(1e-9);
        }
    }

    /// Evicts the least used experts for clearly more used ones, of up to so many bytes but at least one.
    pub fn replace(&mut self, bytes: usize) -> Vec<Admission> {
        let pools = self.mixtures.iter().map(|it| it.pool + 1).max().unwrap_or(0);
        let most = bytes.div_ceil(self.mixtures.iter().map(|it| it.expert_bytes).max().unwrap_or(1));
        let mut swaps = Vec::new();
        for pool in 0..pools {
            let (held, missing) = self.entries_of_pool(pool).partition(|&entry| self.table[entry] > 0);
            let wanted = least(missing, most, |entry| -self.rate(entry));
            for (wanted, victim) in wanted.into_iter().zip(least(held, most, |entry| self.rate(entry))) {
                let tokens = self.tokens[wanted / self.stride];
                let gain = self.uses[wanted] - USES_FACTOR * self.rate(victim) * tokens - USES_MARGIN;
                swaps.extend((gain > 0.0).then_some((gain, wanted, victim)));
            }
        }
        swaps.sort_by(|a, b| b.0.total_cmp(&a.0));
        swaps.into_iter().take(most).map(|(_, wanted, victim)| self.evict(victim, wanted)).collect()
    }

    /// Admits the missing experts that a long step gives the most tokens, so that the bus and the CPU, which takes the
    /// others, end together. The mixtures before this one have run.
    pub fn admit_used(&mut self, mixture: usize, counts: &[u32]) -> (Vec<Admission>, ExpertHits) {
        self.count(mixture, counts);
        let (costs, first) = (self.mixtures[mixture].costs, self.entries(mixture).start);
        let tokens = |entry: usize| counts[entry - first];
        let mut missing = Vec::from_iter(self.missing(mixture).filter(|&entry| tokens(entry) > 0));
        missing.sort_by_key(|&entry| tokens(entry));
        // A step that failed may have left prefetches for another mixture.
        let prefetched = Vec::from_iter(self.prefetched.drain(..).filter(|it| it / self.stride == mixture));
        let misses: u32 = missing.iter().chain(&prefetched).map(|&entry| tokens(entry)).sum();
        let hits = counts.iter().sum::<u32>() - misses;

        let (mut cpu, mut bus) = (0.0, (missing.len() + prefetched.len()) as f64 * costs.upload);
        let is_for_cpu = |&&entry: &&usize| {
            let tokens = f64::from(tokens(entry));
            let saved = costs.upload - tokens * costs.return_row;
            cpu += costs.on_cpu(tokens);
            let is_sooner = cpu < bus && saved > costs.upload / 2.0;
            bus -= saved;
            is_sooner
        };
        let wanted = missing.split_off(missing.iter().take_while(is_for_cpu).count());
        let admissions = self.admit(wanted.into_iter().rev().collect(), mixture..mixture + 1);
        (admissions, ExpertHits { hits: hits.into(), misses: misses.into() })
    }

    /// Admits the experts that a long step is likeliest to upload for a mixture, while the one before it runs.
    pub fn prefetch(&mut self, mixture: usize, tokens: usize) -> Vec<Admission> {
        let costs = self.mixtures[mixture].costs;
        let likely = |entry| f64::from(self.rate(entry)) * tokens as f64;
        let used = Vec::from_iter(self.missing(mixture).filter(|&entry| likely(entry) >= SURELY_USED_TOKENS));
        let is_for_bus = |&&entry: &&usize| costs.on_cpu(likely(entry)) >= PREFETCH_FACTOR * costs.upload;
        let count = used.iter().filter(is_for_bus).count().max(used.len() / PREFETCH_PARTS);
        let wanted = least(used, count, |entry| -self.rate(entry));
        let admissions = self.admit(wanted, mixture - 1..mixture + 1);
        self.prefetched = admissions.iter().map(|it| it.mixture * self.stride + it.expert).collect();
        admissions
    }

    /// Commits as many of one mixture's entries as there are slots to take from mixtures that are not `busy`.
    fn admit(&mut self, wanted: Vec<usize>, busy: Range<usize>) -> Vec<Admission> {
        let pool = self.mixtures[busy.end - 1].pool;
        let is_idle = |&entry: &usize| self.table[entry] > 0 && !busy.contains(&(entry / self.stride));
        // An expert of a later mixture may have to be uploaded again within the step.
        let worth = |entry: usize| {
            let MixtureShape { experts, .. } = self.mixtures[entry / self.stride];
            let mean = experts.chosen as f32 / experts.count as f32;
            self.rate(entry) + if entry / self.stride >= busy.end { mean } else { 0.0 }
        };
        let victims = least(self.entries_of_pool(pool).filter(is_idle).collect(), wanted.len(), worth);
        let admissions =
            Vec::from_iter(victims.into_iter().zip(wanted).map(|(old, new)| self.evict(old, new)));
        self.commit(&admissions);
        admissions
    }

    fn evict(&mut self, victim: usize, entry: usize) -> Admission {
        let slot = std::mem::take(&mut self.table[victim]);
        self.admission(entry, slot)
    }

    fn admission(&self, entry: usize, slot: u32) -> Admission {
        Admission { mixture: entry / self.stride, expert: entry % self.stride, slot }
    }

    /// The share of recent tokens that used an entry.
    fn rate(&self, entry: usize) -> f32 {
        self.uses[entry] / self.tokens[entry / self.stride]
    }

    fn entries(&self, mixture: usize) -> Range<usize> {
        mixture * self.stride..mixture * self.stride + self.mixtures[mixture].experts.count
    }

    fn missing(&self, mixture: usize) -> impl Iterator<Item = usize> {
        self.entries(mixture).filter(|&entry| self.table[entry] == 0)
    }

    fn entries_of_pool(&self, pool: usize) -> impl Iterator<Item = usize> {
        let mixtures = (0..self.mixtures.len()).filter(move |&it| self.mixtures[it].pool == pool);
        mixtures.flat_map(|mixture| self.entries(mixture))
    }
}

/// Up to so many of the entries with the lowest keys, in ascending order.
fn least(entries: Vec<usize>, count: usize, key: impl Fn(usize) -> f32) -> Vec<usize> {
    let mut keyed = Vec::from_iter(entries.into_iter().map(|entry| (key(entry), entry)));
    let order = |a: &(f32, usize), b: &(f32, usize)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
    if count < keyed.len() {
        keyed.select_nth_unstable_by(count, order);
        keyed.truncate(count);
    }
    keyed.sort_unstable_by(order);
    keyed.into_iter().map(|(_, entry)| entry).collect()
}
