//! With the pools that a server has, an agent's prompts come from the cache but for their new text and two pages.

use gruffle_core::{Limits, PAGE_TOKENS};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{LIMITS, Rig, fake};
use crate::chat::Outline;
use crate::options::Sampling;
use crate::scheduler::{Goal, Sampler, size_pools};

const STEP_TOKENS: usize = 256;
const SYSTEM: u32 = 0;
const USER: u32 = 1;
const RESULT: u32 = 2;
const OPENER: u32 = 3;
const ANSWER: u32 = 4;
const ASIDE: u32 = 5;

/// A sliding window, and whether there is recurrent state.
type Layers = (Option<usize>, bool);

fn layers() -> impl Strategy<Value = Layers> {
    prop_oneof![Just((None, true)), Just((Some(128), false)), Just((Some(512), false))]
}

/// A server that runs one sequence at a time, and so has the smallest pools.
fn server((window, recurrent): Layers, depth: usize) -> Rig {
    let program = fake::program(window, recurrent, None);
    let limits = Limits { sequences: 1, tokens: STEP_TOKENS, context: 16_384, pages: 1024, ..LIMITS };
    Rig::with_program(size_pools(limits, &program, 3), program, depth, true)
}

/// Answers a prompt, and returns where its computation started and the answer. It takes at most two extra steps.
fn ask(rig: &mut Rig, prompt: &[u32], outline: Outline, draws: usize) -> (usize, Vec<u32>) {
    let goal = Goal { outline, ..Goal::generate(draws, Sampler::new(Sampling::greedy())) };
    rig.scheduler.add(prompt.to_vec(), goal, rig.salt.clone());
    let answer = rig.drain();
    let steps = rig.take_shapes();
    let start = steps[0][0].0;
    assert!(steps.len() - (draws - 1) <= (prompt.len() - start).div_ceil(STEP_TOKENS) + 2, "{steps:?}");
    (start, answer)
}

/// The lengths of a user's message, and of each answer with the tool's result that follows it.
fn turn() -> impl Strategy<Value = (usize, Vec<(usize, usize)>)> {
    (1..300usize, prop::collection::vec((prop_oneof![4 => 1..8usize, 1 => 1..150usize], 1..300usize), 1..14))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 10,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The template ends each prompt with an opener. It keeps the openers and the reasoning only since the user's
    /// last message, and only if the client `sends_reasoning` back.
    #[test]
    fn each_turn_starts_near_where_it_parts_from_the_earlier_prompts(
        layers in layers(),
        depth in 1..3usize,
        system in 200..900usize,
        opener in 1..=32usize,
        sends_reasoning: bool,
        turns in prop::collection::vec(turn(), 2..4),
    ) {
        let mut rig = server(layers, depth);
        let mut history = vec![SYSTEM; system];
        let mut repeated = 0;
        for (message, rounds) in turns {
            history.extend(vec![USER; message]);
            let (mut chat, turn_start) = (history.clone(), history.len());
            for (round, (draws, result)) in rounds.into_iter().enumerate() {
                let prompt = [&chat[..], &vec![OPENER; opener]].concat();
                let outline = Outline { system_tokens: system, ends_with_tool_result: round > 0, ..Outline::default() };
                let (start, answer) = ask(&mut rig, &prompt, outline, draws);
                prop_assert!(start + 2 * PAGE_TOKENS > repeated, "{start} of {repeated} in round {round}");
                let plain = [vec![ANSWER; 9], vec![RESULT; result]].concat();
                repeated = chat.len();
                if sends_reasoning {
                    chat = [prompt, answer].concat();
                    repeated = chat.len() - 1;
                }
                chat.extend(&plain);
                history.extend(plain);
            }
            if sends_reasoning {
                repeated = turn_start;
            }
        }
        let another_chat = [vec![SYSTEM; system], vec![ASIDE; 300]].concat();
        let (start, _) = ask(&mut rig, &another_chat, Outline::default(), 1);
        prop_assert!(start + 2 * PAGE_TOKENS > system, "{start} of a system prompt of {system}");
    }

    #[test]
    fn a_chat_goes_on_from_a_last_message_that_loses_what_was_added_to_it(
        layers in layers(),
        depth in 1..3usize,
        history in 200..2000usize,
        added in 200..2000usize,
    ) {
        let mut rig = server(layers, depth);
        let outline = Outline { before_questions: [0, history], ..Outline::default() };
        ask(&mut rig, &[vec![USER; history + 9], vec![ASIDE; added]].concat(), outline, 5);
        let (start, _) = ask(&mut rig, &[vec![USER; history + 9], vec![ANSWER; 50]].concat(), Outline::default(), 1);
        prop_assert!(start + PAGE_TOKENS > history, "{start} of {history}");
    }

    /// A system prompt is computed once, and any other start at most twice.
    #[test]
    fn a_shared_start_comes_from_the_cache(
        layers in layers(),
        depth in 1..3usize,
        shared in 200..2000usize,
        is_a_system_prompt: bool,
        rests in prop::collection::vec((1..1500usize, 1..100usize), 6),
    ) {
        let mut rig = server(layers, depth);
        let outline = Outline { system_tokens: if is_a_system_prompt { shared } else { 0 }, ..Outline::default() };
        let mut misses = 0;
        for (token, (rest, draws)) in (1..).zip(rests) {
            let (start, _) = ask(&mut rig, &[vec![SYSTEM; shared], vec![token; rest]].concat(), outline, draws);
            misses += usize::from(start + 2 * PAGE_TOKENS <= shared);
        }
        prop_assert!(misses <= if is_a_system_prompt { 1 } else { 2 }, "{misses}");
    }
}
