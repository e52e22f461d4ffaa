//! Under any limits and any load, each request gets what it would get alone, and every page and slot comes back.

use std::collections::BTreeMap;

use gruffle_core::{HeadKind, Limits, logprobs};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{LIMITS, Rig, fake};
use crate::chat::Outline;
use crate::options::Sampling;
use crate::scheduler::cache::{WindowPool, reach};
use crate::scheduler::{Goal, Output, Owner, Sampler, Scheduler, Steering};

#[derive(Clone, Debug)]
struct Job {
    arrives_at: usize,
    prompt: Vec<u32>,
    /// How many of the prompt's last positions to score, at most.
    scored: usize,
    draws: usize,
    sampling: Sampling,
    /// Whether its draws wait for the host, as those under a grammar do.
    is_late: bool,
    /// Whether it wants the log-probability of each token, and of its prompt's in place of their logits.
    logprobs: bool,
    outline: Outline,
    owner: Owner,
    salt: Option<u8>,
    cancelled_at: Option<usize>,
    /// The position at which it overflows, as does any job with the same tokens up to there.
    overflows_at: Option<usize>,
    /// The most tokens that take LongRoPE's short factors.
    original_context: usize,
}

impl Job {
    fn goal(&self) -> Goal {
        let mut sampler = Sampler::new(self.sampling.clone());
        sampler.logprobs = self.logprobs.then_some(0);
        sampler.steering = if self.is_late { Steering::Watched } else { Steering::Free };
        let end = self.prompt.len() - usize::from(self.draws > 0);
        Goal {
            layout: Default::default(),
            scored: end.saturating_sub(self.scored)..end,
            prompt_logprobs: (self.logprobs && self.draws > 0).then_some(0),
            draws: self.draws,
            sampler,
            outline: self.outline,
            owner: self.owner,
        }
    }

    /// The prompt and the tokens that follow it, computed with no scheduler and no cache.
    fn text(&self) -> Vec<u32> {
        let (Goal { draws, sampler, .. }, mut tokens) = (self.goal(), self.prompt.clone());
        for index in 0..draws {
            let (&last, history) = tokens.split_last().unwrap();
            let mut logits = fake::logits(&tokens, tokens.len() > self.original_context);
            tokens.push(sampler.draw(index, history).sample(&mut logits, last));
        }
        tokens
    }

    fn inputs(&self) -> Vec<u32> {
        self.text()[..self.prompt.len() + self.draws.saturating_sub(1)].to_vec()
    }

    /// The logits and then the tokens.
    fn alone(&self) -> Vec<f32> {
        let tokens = self.text();
        let is_long = self.prompt.len() > self.original_context;
        let logprob = |last: usize, is_long| {
            logprobs(&fake::logits(&tokens[..=last], is_long), tokens[last + 1], 0)[0].1
        };
        let scores = self.goal().scored.flat_map(|last| match self.goal().prompt_logprobs {
            Some(_) => vec![logprob(last, is_long)],
            None => fake::logits(&tokens[..=last], is_long),
        });
        let drawn = (self.prompt.len()..tokens.len()).flat_map(|at| {
            [tokens[at] as f32]
                .into_iter()
                .chain(self.logprobs.then(|| logprob(at - 1, at > self.original_context)))
        });
        scores.chain(drawn).collect()
    }
}

/// Runs of few tokens, with lengths around a page's, so that prompts often share pages and often nearly do.
fn prompt(max_runs: usize) -> impl Strategy<Value = Vec<u32>> {
    let run =
        (0..2u32, prop_oneof![Just(64), 1..4usize, 60..68usize]).prop_map(|(id, length)| vec![id; length]);
    prop::collection::vec(run, 1..=max_runs).prop_map(|runs| runs.concat())
}

fn job(max_runs: usize) -> impl Strategy<Value = Job> {
    let sampling = (any::<u64>(), 0..12usize).prop_map(|(seed, penalty_window)| Sampling {
        seed: Some(seed),
        penalty_window,
        frequency_penalty: 0.5,
        ..Sampling::default()
    });
    let work =
        prop_oneof![4 => (Just(0), 1..80usize), 1 => (1..80usize, Just(0)), 1 => (1..80usize, 1..80usize)];
    let kind = (prop::bool::weighted(0.15), prop::bool::weighted(0.3));
    let cancelled_at = prop::option::weighted(0.3, 0..80usize);
    let salt = prop::option::weighted(0.9, prop_oneof![5 => Just(0), 1 => Just(1)]);
    let outline = (0..300usize, any::<bool>()).prop_map(|(system_tokens, ends_with_tool_result)| Outline {
        system_tokens,
        before_questions: [system_tokens / 2, 2 * system_tokens],
        ends_with_tool_result,
    });
    let owner = (0..2u64, prop::option::of(0..2u64)).prop_map(|(client, group)| Owner { client, group });
    (0..40usize, prompt(max_runs), work, sampling, kind, outline, owner, salt, cancelled_at).prop_map(
        |(
            arrives_at,
            prompt,
            (scored, draws),
            sampling,
            (is_late, logprobs),
            outline,
            owner,
            salt,
            cancelled_at,
        )| Job {
            arrives_at,
            prompt,
            scored,
            draws,
            sampling,
            is_late,
            logprobs,
            outline,
            owner,
            salt,
            cancelled_at,
            overflows_at: None,
            original_context: usize::MAX,
        },
    )
}

fn jobs(max_runs: usize) -> impl Strategy<Value = Vec<Job>> {
    prop::collection::vec(job(max_runs), 1..8)
}

/// Any kinds of layer, with from the fewest window pages and slots that will do to plenty.
fn layers() -> impl Strategy<Value = (Limits, Option<usize>)> {
    let window = prop::option::weighted(0.8, prop_oneof![1..4usize, 63..67usize, 127..131usize, 1..200usize]);
    let spare_slots = prop::option::weighted(0.3, 0..5usize);
    (limits(), window, prop_oneof![0..3usize, 0..20usize], spare_slots).prop_map(
        |(limits, window, spare, slots)| {
            let window_pages = window.map_or(0, |window| reach(window) + 1 + spare);
            let slots = slots.map_or(0, |spare| limits.sequences + spare);
            (Limits { context: 576, pages: 3 * limits.pages - 6, window_pages, slots, ..limits }, window)
        },
    )
}

/// Has each job begin with so many tokens of the text of the one before, as far as they go.
fn share_starts(jobs: &mut [Job], counts: &[usize]) {
    for (index, &count) in (1..jobs.len()).zip(counts) {
        let earlier = jobs[index - 1].text();
        jobs[index].prompt.iter_mut().zip(earlier).take(count).for_each(|(token, shared)| *token = shared);
    }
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

fn check(mut rig: Rig, jobs: &[Job]) {
    rig.log.lock().unwrap().tile = jobs.len().is_multiple_of(2).then_some(2);
    let overflow = |job: &Job| job.overflows_at.and_then(|last| Some(job.inputs().get(..=last)?.to_vec()));
    let overflows: Vec<_> = jobs.iter().filter_map(overflow).collect();
    rig.log.lock().unwrap().overflows.clone_from(&overflows);
    let must_fail = |job: &Job| overflows.iter().any(|prefix| job.inputs().starts_with(prefix));
    let mut open = BTreeMap::new();
    for step in 0.. {
        for job in jobs.iter().filter(|job| job.arrives_at == step) {
            let salt = job.salt.map(|salt| [salt].into());
            open.insert(rig.scheduler.add(job.prompt.clone(), job.goal(), salt), (job, Vec::new()));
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
            let failed = matches!(event.output, Output::Failed(_));
            match event.output {
                Output::Token(token, logprobs) => {
                    received.extend([token as f32].into_iter().chain(logprobs.map(|it| it.chosen)))
                }
                Output::PromptLogprobs(scores) => received.extend(scores.iter().map(|it| it.chosen)),
                Output::DeadEnd => unreachable!("no job has a grammar"),
                Output::Logits(rows) => received.extend(rows),
                Output::Failed(_) => assert!(event.last && job.alone().starts_with(received)),
            }
            if event.last {
                assert_eq!(failed, must_fail(job));
                assert!(failed || *received == job.alone());
                open.remove(&event.id);
            }
        }
        if open.is_empty() && jobs.iter().all(|job| job.arrives_at <= step) {
            break;
        }
        assert!(step < 20_000, "the scheduler makes no progress");
    }
    let Scheduler { queue, limits, .. } = &rig.scheduler;
    let pools = &queue.pools;
    assert_eq!(pools.pages.available(), limits.pages);
    assert_eq!(pools.windows.as_ref().map_or(0, WindowPool::available), limits.window_pages);
    while !rig.scheduler.in_flight.is_empty() || rig.scheduler.started.is_some() {
        rig.scheduler.step().unwrap();
    }
    assert_eq!(rig.scheduler.queue.pools.states.available(), rig.scheduler.limits.slots);
}

/// Gives all jobs the length at which RoPE changes, and each the position at which its numbers overflow.
fn set_hazards(jobs: &mut [Job], original_context: Option<usize>, overflows: Vec<Option<usize>>) {
    for (job, position) in jobs.iter_mut().zip(overflows) {
        job.original_context = original_context.unwrap_or(usize::MAX);
        job.overflows_at = position;
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn with_one_step_at_a_time(limits in limits(), reuse: bool, jobs in jobs(3)) {
        check(Rig::new(limits, 1, reuse), &jobs);
    }

    #[test]
    fn with_a_step_queued_ahead(limits in limits(), reuse: bool, jobs in jobs(3)) {
        check(Rig::new(limits, 2, reuse), &jobs);
    }

    #[test]
    fn with_recurrent_state(
        limits in limits(),
        spare in prop_oneof![Just(0), 1..5usize],
        depth in 1..3usize,
        reuse in prop::bool::weighted(0.8),
        mut jobs in jobs(7),
        shared in prop::collection::vec(0..400usize, 8),
    ) {
        share_starts(&mut jobs, &shared);
        let limits = Limits { context: 576, pages: 3 * limits.pages - 6, slots: limits.sequences + spare, ..limits };
        check(Rig::new(limits, depth, reuse), &jobs);
    }

    #[test]
    fn with_windows(
        (limits, window) in layers(),
        depth in 1..3usize,
        reuse in prop::bool::weighted(0.9),
        mut jobs in jobs(7),
        shared in prop::collection::vec(0..400usize, 8),
    ) {
        share_starts(&mut jobs, &shared);
        check(Rig::with_window(limits, window, depth, reuse), &jobs);
    }

    #[test]
    fn with_long_rope(
        (limits, window) in layers(),
        depth in 1..3usize,
        reuse in prop::bool::weighted(0.8),
        original_context in prop_oneof![Just(128), 1..200usize],
        mut jobs in jobs(3),
        shared in prop::collection::vec(0..200usize, 8),
        overflows in prop::collection::vec(prop::option::weighted(0.1, 0..200usize), 8),
    ) {
        for (job, position) in jobs.iter_mut().zip(overflows) {
            job.original_context = original_context;
            job.overflows_at = position;
        }
        share_starts(&mut jobs, &shared);
        let program = fake::program(window, limits.slots > 0, Some(original_context));
        check(Rig::with_program(limits, program, depth, reuse), &jobs);
    }

    #[test]
    fn with_drafts(
        (limits, window) in layers(),
        (drafts, outputs, adjustments) in (prop_oneof![1..8usize, Just(63)], 1..80usize, 0..200usize),
        (reuse, has_draft_model, is_recurrent) in (prop::bool::weighted(0.9), prop::bool::weighted(0.3), any::<bool>()),
        original_context in prop::option::weighted(0.2, 1..200usize),
        mut jobs in jobs(4),
        shared in prop::collection::vec(0..300usize, 8),
        overflows in prop::collection::vec(prop::option::weighted(0.1, 0..200usize), 8),
    ) {
        set_hazards(&mut jobs, original_context, overflows);
        share_starts(&mut jobs, &shared);
        let limits = Limits { drafts, outputs, adjustments, ..limits };
        let rig = Rig::with_program(limits, fake::program(window, limits.slots > 0, original_context), 2, reuse);
        let rig = match has_draft_model {
            true => rig.with_draft_model(&fake::program(Some(70), is_recurrent, original_context)).0,
            false => rig.with_scripted_drafts(),
        };
        check(rig, &jobs);
    }

    #[test]
    fn with_a_head(
        (limits, window) in layers(),
        (drafts, outputs, adjustments) in (1..8usize, 1..40usize, 0..200usize),
        kind in prop_oneof![Just(HeadKind::OwnCache), Just(HeadKind::ModelCache)],
        original_context in prop::option::weighted(0.2, 1..200usize),
        mut jobs in jobs(4),
        shared in prop::collection::vec(0..300usize, 8),
        overflows in prop::collection::vec(prop::option::weighted(0.1, 0..200usize), 8),
    ) {
        set_hazards(&mut jobs, original_context, overflows);
        share_starts(&mut jobs, &shared);
        let program = fake::with_head(window, limits.slots > 0, original_context, kind);
        check(Rig::with_head(Limits { drafts, outputs, adjustments, ..limits }, program), &jobs);
    }

    #[test]
    fn with_numbers_that_overflow(
        (limits, window) in layers(),
        depth in 1..3usize,
        reuse in prop::bool::weighted(0.8),
        mut jobs in jobs(3),
        overflows in prop::collection::vec(prop::option::weighted(0.5, 0..200usize), 8),
    ) {
        jobs.iter_mut().zip(overflows).for_each(|(job, position)| job.overflows_at = position);
        check(Rig::with_window(limits, window, depth, reuse), &jobs);
    }
}
