//! The state of recurrent models, pure and hybrid.

use super::{File, VOCABULARY, cpu};
use crate::placement::{limits_for, open_backend};
use crate::{Device, Engine, Error, Request, Sampling};

const PURE: [&str; 4] = ["mamba", "falcon-mamba", "mamba2-2-groups", "mamba2-4-groups"];
const HYBRID: [&str; 4] = ["qwen35", "qwen35moe", "nemotron_h", "lfm2"];

fn models() -> impl Iterator<Item = &'static str> {
    PURE.into_iter().chain(HYBRID)
}

pub fn text(length: usize, seed: u32) -> Vec<u32> {
    (0..length as u32).map(|index| 3 + (index * index + seed * (index + 1)) % 37).collect()
}

pub fn request(prompt: &[u32]) -> Request {
    Request::tokens(prompt.to_vec()).sampling(Sampling::greedy()).max_tokens(70).ignore_end_tokens(true)
}

/// The logits after a prompt, which tell apart states that would draw the same token.
pub fn last_logits(engine: &mut Engine, prompt: &[u32]) -> Vec<f32> {
    let mut logits = Vec::new();
    let keep = |row: &[f32]| {
        logits.extend(row);
        Ok::<_, Error>(())
    };
    engine.score(prompt, prompt.len() - 1, keep).unwrap();
    logits
}

#[track_caller]
pub fn assert_same(logits: &[f32], expected: &[f32]) {
    assert_eq!([logits.len(), expected.len()], [VOCABULARY; 2]);
    assert!(logits.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{logits:?} is not {expected:?}");
}

#[test]
fn a_prompt_may_be_split_at_any_position() {
    for name in models() {
        let (model, prompt) = (File::open(name).model().unwrap(), text(12, 1));
        let logits = |step| last_logits(&mut Engine::new(&model, cpu().step_tokens(step)).unwrap(), &prompt);
        let whole = logits(prompt.len());
        (1..prompt.len()).for_each(|step| assert_same(&logits(step), &whole));
    }
}

#[test]
fn nothing_of_a_finished_or_cancelled_request_reaches_the_next() {
    for (name, reuse) in models().flat_map(|name| [(name, false), (name, true)]) {
        let mut engine = Engine::new(&File::open(name).model().unwrap(), cpu().prefix_reuse(reuse)).unwrap();
        let alone = last_logits(&mut engine, &text(2, 1));
        for updates in [usize::MAX, 3] {
            engine
                .generate(request(&text(70, 2)))
                .unwrap()
                .take(updates)
                .for_each(|update| _ = update.unwrap());
            assert_eq!(last_logits(&mut engine, &text(2, 1)), alone);
        }
    }
}

#[test]
fn the_same_a_longer_a_shorter_and_an_edited_prompt_match_a_cold_run() {
    for name in models() {
        let (model, first) = (File::open(name).model().unwrap(), text(130, 1));
        let [mut warm, mut cold] =
            [true, false].map(|reuse| Engine::new(&model, cpu().prefix_reuse(reuse)).unwrap());
        let mut edited = first.clone();
        edited[127] = 0;
        for prompt in [text(130, 1), text(133, 1), text(129, 1), text(128, 1), text(66, 1), edited] {
            warm.generate(request(&first)).unwrap().for_each(|update| _ = update.unwrap());
            assert_same(&last_logits(&mut warm, &prompt), &last_logits(&mut cold, &prompt));
        }
    }
}

#[test]
fn memory_does_not_depend_on_the_context() {
    for name in PURE {
        let model = File::open(name).model().unwrap();
        let memory = |context| {
            let limits = limits_for(&cpu().context(context), model.program(), context, Device::Cpu).unwrap();
            open_backend(&cpu()).unwrap().load(model.program(), limits).unwrap().memory()
        };
        assert_eq!(memory(1 << 20), memory(512));
    }
}
