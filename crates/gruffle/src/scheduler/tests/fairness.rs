//! Nobody's large request holds up another's small one.

use gruffle_core::Limits;

use super::{LIMITS, Rig};
use crate::options::Sampling;
use crate::scheduler::{Goal, Owner, Pace, RequestId, Sampler};

const ROOMY: Limits = Limits { context: 2048, pages: 200, ..LIMITS };

impl Rig {
    fn generate_for(&mut self, client: u64, group: Option<u64>, prompt: &[u32], count: usize) -> RequestId {
        let goal = Goal::generate(count, Sampler::new(Sampling::greedy()));
        self.scheduler.add(
            prompt.to_vec(),
            Goal { owner: Owner { client, group }, ..goal },
            self.salt.clone(),
        )
    }

    fn run(&mut self, steps: usize) {
        (0..steps).for_each(|_| drop(self.scheduler.step().unwrap()));
    }

    fn steps_until_token(&mut self, id: RequestId) -> usize {
        (1..2000).find(|_| self.scheduler.step().unwrap().iter().any(|event| event.id == id)).unwrap()
    }

    fn running_of(&self, client: u64) -> usize {
        let queue = &self.scheduler.queue;
        queue.sequences[..queue.running].iter().filter(|it| it.goal.owner.client == client).count()
    }
}

#[test]
fn a_short_prompt_overtakes_with_half_of_a_step_and_an_equal_one_does_not() {
    let mut rig = Rig::new(ROOMY, 1, false);
    rig.generate(&[1; 1000], 1);
    rig.generate(&[2; 1000], 1);
    rig.generate(&[3; 70], 1);
    rig.run(4);
    let expected = [vec![(0, 100)], vec![(0, 50), (100, 50)], vec![(50, 20), (150, 80)], vec![(230, 100)]];
    assert_eq!(rig.take_shapes(), expected);
}

#[test]
fn the_next_turn_of_a_long_chat_counts_as_short() {
    let mut rig = Rig::new(ROOMY, 2, true);
    rig.start(&[1; 1000]);
    rig.generate(&[2; 2000], 1);
    rig.run(1);
    let turn = rig.generate(&[1; 1005], 1);
    assert_eq!(rig.steps_until_token(turn), 2);
}

#[test]
fn steps_are_short_beside_a_stream_but_not_for_a_lone_prompt_or_a_crowd() {
    for (streams, prompts, tokens) in [(0, 1, 100), (1, 1, 16), (5, 7, 20), (1, 8, 32), (1, 60, 100)] {
        let mut rig = Rig::new(Limits { sequences: 64, outputs: 64, ..ROOMY }, 1, false);
        rig.scheduler.pace = Pace { chunk: 16 };
        (0..streams).for_each(|_| _ = rig.generate(&[1], 9));
        rig.run(1);
        (0..prompts).for_each(|_| _ = rig.generate(&[2; 150], 1));
        rig.run(1);
        let step: usize = rig.take_shapes().last().unwrap().iter().map(|&(_, length)| length).sum();
        assert_eq!(step, tokens, "{streams} {prompts}");
    }
}

#[test]
fn whoever_has_no_place_takes_one_from_a_busy_client_or_a_large_group() {
    let few_pages = Limits { sequences: 8, outputs: 8, pages: 5, ..LIMITS };
    for limits in [LIMITS, few_pages] {
        for (group, newcomer) in [(None, 1), (Some(7), 0)] {
            let mut rig = Rig::new(limits, 2, true);
            (0..20).for_each(|_| _ = rig.generate_for(0, group, &[1; 5], 200));
            rig.run(3);
            let other = rig.generate_for(newcomer, None, &[2; 5], 200);
            assert_eq!(rig.steps_until_token(other), 2);
        }
    }
}

#[test]
fn free_places_go_to_the_client_that_has_the_fewest() {
    let mut rig = Rig::new(ROOMY, 1, true);
    for client in [0, 0, 0, 0, 0, 1, 1, 1, 1, 1] {
        rig.generate_for(client, None, &[1; 5], 100);
    }
    for steps in [1, 100] {
        rig.run(steps);
        assert_eq!([rig.running_of(0), rig.running_of(1)], [2, 2]);
    }
}

#[test]
fn brief_requests_borrow_the_only_place_for_half_of_the_time_at_most() {
    let mut rig = Rig::new(Limits { sequences: 1, ..ROOMY }, 1, true);
    let long = rig.generate(&[1; 5], 1000);
    rig.run(10);
    let brief = Vec::from_iter((0..30).map(|_| rig.generate(&[2; 5], 4)));
    assert_eq!(rig.steps_until_token(brief[0]), 1);
    let events = Vec::from_iter((0..79).flat_map(|_| rig.scheduler.step().unwrap()));
    assert_eq!(events.iter().filter(|event| event.id == long).count(), 40);
}

#[test]
fn a_busy_client_takes_no_place_from_the_group_of_one_that_has_fewer() {
    let mut rig = Rig::new(Limits { sequences: 5, outputs: 5, ..ROOMY }, 1, true);
    (0..2).for_each(|_| _ = rig.generate_for(1, Some(7), &[1; 5], 100));
    (0..9).for_each(|_| _ = rig.generate_for(0, None, &[2; 5], 100));
    rig.run(5);
    assert_eq!([rig.running_of(0), rig.running_of(1)], [3, 2]);
}

#[test]
fn short_prompts_pass_one_that_waits_for_pages_but_do_not_starve_it() {
    let mut rig = Rig::new(Limits { context: 1280, pages: 20, ..LIMITS }, 1, false);
    rig.generate(&[1; 600], 100);
    rig.run(6);
    let long = rig.generate(&[2; 1280], 1);
    let short = rig.generate(&[3; 5], 70);
    assert_eq!(rig.steps_until_token(short), 1);
    let is_answered = (0..30).any(|_| {
        rig.generate(&[3; 5], 70);
        (0..10).flat_map(|_| rig.scheduler.step().unwrap()).any(|event| event.id == long)
    });
    assert!(is_answered);
}

#[test]
fn sequences_past_a_tiles_end_take_turns_to_wait_and_draw_the_same_tokens() {
    let run = |tile| {
        let mut rig = Rig::new(Limits { sequences: 6, outputs: 6, ..ROOMY }, 2, false);
        rig.log.lock().unwrap().tile = tile;
        (0..6).for_each(|token| _ = rig.generate(&[token; 3], 40));
        rig.run(1 + 30);
        let texts = Vec::from_iter(rig.scheduler.queue.sequences.iter().map(|it| it.tokens.clone()));
        (texts, rig.take_batches().iter().map(|batch| batch.spans.len()).collect::<Vec<_>>())
    };
    let [(plain, _), (texts, sizes)] = [None, Some(4)].map(run);
    assert!(sizes[1..].iter().all(|&size| size == 4), "{sizes:?}");
    for (text, plain) in texts.iter().zip(&plain) {
        assert_eq!(text[..], plain[..3 + 1 + 20]);
    }
}
