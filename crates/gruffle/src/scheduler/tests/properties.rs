//! Under any limits and any load, each request gets what it would get alone, and every page and slot comes back.

use std::collections::BTreeMap;

use gruffle_core::Limits;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{LIMITS, Rig, fake};
use crate::sampling::{Sampler, Sampling};
use crate::scheduler::{Goal, Output};

#[derive(Clone, Debug)]
struct Job {
    arrives_at: usize,
    prompt: Vec<u32>,
    /// How many of the prompt's last positions to score, at most.
    scored: usize,
    draws: usize,
    sampling: Sampling,
    on_host: bool,
    cancelled_at: Option<usize>,
}

impl Job {
    fn goal(&self) -> Goal {
        let mut sampler = Sampler::new(self.sampling.clone());
        sampler.logprobs = self.on_host.then_some(0);
        let end = self.prompt.len() - usize::from(self.draws > 0);
        Goal { scored: end.saturating_sub(self.scored)..end, draws: self.draws, sampler }
    }

    /// The logits and then the tokens, computed with no scheduler and no cache.
    fn alone(&self) -> Vec<f32> {
        let (Goal { scored, draws, sampler }, mut tokens) = (self.goal(), self.prompt.clone());
        for index in 0..draws {
            let (&last, history) = tokens.split_last().unwrap();
            tokens.push(sampler.draw(index, history).sample(&mut fake::logits(&tokens), last));
        }
        let logits = scored.flat_map(|last| fake::logits(&tokens[..=last]));
        logits.chain(tokens[self.prompt.len()..].iter().map(|&token| token as f32)).collect()
    }
}

/// Runs of few tokens, with lengths around a page's, so that prompts often share pages and often nearly do.
fn prompt() -> impl Strategy<Value = Vec<u32>> {
    let run =
        (0..2u32, prop_oneof![Just(64), 1..4usize, 60..68usize]).prop_map(|(id, length)| vec![id; length]);
    prop::collection::vec(run, 1..4).prop_map(|runs| runs.concat())
}

fn job() -> impl Strategy<Value = Job> {
    let sampling = (any::<u64>(), 0..12usize).prop_map(|(seed, penalty_window)| Sampling {
        seed: Some(seed),
        penalty_window,
        frequency_penalty: 0.5,
        ..Sampling::default()
    });
    let work =
        prop_oneof![4 => (Just(0), 1..80usize), 1 => (1..80usize, Just(0)), 1 => (1..80usize, 1..80usize)];
    let (on_host, cancelled_at) = (prop::bool::weighted(0.1), prop::option::weighted(0.3, 0..80usize));
    (0..40usize, prompt(), work, sampling, on_host, cancelled_at).prop_map(
        |(arrives_at, prompt, (scored, draws), sampling, on_host, cancelled_at)| Job {
            arrives_at,
            prompt,
            scored,
            draws,
            sampling,
            on_host,
            cancelled_at,
        },
    )
}

fn limits() -> impl Strategy<Value = Limits> {
    (prop_oneof![1..8usize, 8..200usize], 1..6usize, 1..6usize, 5..10usize, 0..16usize).prop_map(
        |(tokens, sequences, outputs, pages, adjustments)| Limits {
            tokens,
            sequences,
            outputs,
            pages,
            adjustments,
            ..LIMITS
        },
    )
}

fn check(limits: Limits, depth: usize, reuse: bool, jobs: &[Job]) {
    let mut rig = Rig::new(limits, depth, reuse);
    let mut open = BTreeMap::new();
    for step in 0.. {
        for job in jobs.iter().filter(|job| job.arrives_at == step) {
            open.insert(rig.scheduler.add(job.prompt.clone(), job.goal()), (job, Vec::new()));
        }
        open.retain(|&id, (job, received)| {
            let cancel = job.cancelled_at == Some(step - job.arrives_at);
            if cancel {
                assert!(job.alone().starts_with(received));
                rig.scheduler.cancel(id);
            }
            !cancel
        });
        for event in rig.scheduler.step().unwrap() {
            let (job, received) = open.get_mut(&event.id).expect("only open requests get results");
            match event.output {
                Output::Token(token, _) => received.push(token as f32),
                Output::DeadEnd => unreachable!("no job has a grammar"),
                Output::Logits(rows) => received.extend(rows),
            }
            if event.last {
                assert_eq!(*received, job.alone());
                open.remove(&event.id);
            }
        }
        if open.is_empty() && jobs.iter().all(|job| job.arrives_at <= step) {
            break;
        }
        assert!(step < 20_000, "the scheduler makes no progress");
    }
    assert_eq!(rig.scheduler.pool.available(), limits.pages);
    while !rig.scheduler.in_flight.is_empty() {
        rig.scheduler.step().unwrap();
    }
    assert_eq!(rig.scheduler.states.available(), limits.slots);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn with_one_step_at_a_time(limits in limits(), reuse: bool, jobs in prop::collection::vec(job(), 1..8)) {
        check(limits, 1, reuse, &jobs);
    }

    #[test]
    fn with_a_step_queued_ahead(limits in limits(), reuse: bool, jobs in prop::collection::vec(job(), 1..8)) {
        check(limits, 2, reuse, &jobs);
    }

    #[test]
    fn with_recurrent_state(
        limits in limits(),
        spare in 0..5usize,
        depth in 1..3usize,
        reuse in prop::bool::weighted(0.8),
        jobs in prop::collection::vec(job(), 1..8),
    ) {
        check(Limits { slots: limits.sequences + spare, ..limits }, depth, reuse, &jobs);
    }
}
