//! The Mamba models against transformers, whose results `tests/fixtures/mamba.py` recorded, and their state.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{FIXTURES, File, mean_divergence};
use crate::{Device, Engine, Error, Options, Request, Sampling};

const VOCABULARY: usize = 40;
const MODELS: [&str; 4] = ["mamba", "falcon-mamba", "mamba2-2-groups", "mamba2-4-groups"];

#[derive(Deserialize)]
struct Recorded {
    tokens: Vec<u32>,
    /// For each model, a row for each of the last few tokens.
    log_probabilities: BTreeMap<String, Vec<f64>>,
}

fn file(name: &str) -> File {
    match name {
        "falcon-mamba" => File::open("mamba").key("mamba.ssm.dt_b_c_rms", true),
        _ => File::open(name),
    }
}

fn cpu() -> Options {
    Options::default().device(Device::Cpu).threads(2)
}

fn text(length: usize, seed: u32) -> Vec<u32> {
    (0..length as u32).map(|index| 3 + (index * index + seed * (index + 1)) % 37).collect()
}

fn request(prompt: &[u32]) -> Request {
    Request::tokens(prompt.to_vec()).sampling(Sampling::greedy()).max_tokens(70).ignore_end_tokens(true)
}

/// The logits after a prompt, which tell apart states that would draw the same token.
fn last_logits(engine: &mut Engine, prompt: &[u32]) -> Vec<f32> {
    let mut logits = Vec::new();
    let keep = |row: &[f32]| {
        logits.extend(row);
        Ok::<_, Error>(())
    };
    engine.score(prompt, prompt.len() - 1, keep).unwrap();
    logits
}

#[track_caller]
fn assert_same(logits: &[f32], expected: &[f32]) {
    assert_eq!([logits.len(), expected.len()], [VOCABULARY; 2]);
    assert!(logits.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{logits:?} is not {expected:?}");
}

#[test]
fn probabilities_are_those_of_transformers_with_steps_of_any_size() {
    let Recorded { tokens, log_probabilities } =
        serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/mamba.json")).unwrap()).unwrap();
    for (name, step) in MODELS.into_iter().flat_map(|name| [1, 2, 3, 7, 512].map(|step| (name, step))) {
        let first = tokens.len() - log_probabilities[name].len() / VOCABULARY;
        let logits = file(name).logits(cpu().step_tokens(step), &tokens, first);
        for (other, theirs) in &log_probabilities {
            let divergence = mean_divergence(theirs, &logits, VOCABULARY);
            let fits = if other == name { divergence.abs() < 1e-4 } else { divergence > 1e-2 };
            assert!(fits, "{name} is {divergence} from {other} with steps of {step}");
        }
    }
}

#[test]
fn a_prompt_may_be_split_at_any_position() {
    for name in MODELS {
        let (model, prompt) = (file(name).model().unwrap(), text(12, 1));
        let logits = |step| last_logits(&mut Engine::new(&model, cpu().step_tokens(step)).unwrap(), &prompt);
        let whole = logits(prompt.len());
        (1..prompt.len()).for_each(|step| assert_same(&logits(step), &whole));
    }
}

#[test]
fn nothing_of_a_finished_or_cancelled_request_reaches_the_next() {
    for (name, reuse) in MODELS.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let mut engine = Engine::new(&file(name).model().unwrap(), cpu().prefix_reuse(reuse)).unwrap();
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
    for name in MODELS {
        let (model, first) = (file(name).model().unwrap(), text(130, 1));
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
    for name in MODELS {
        let model = file(name).model().unwrap();
        let memory = |context| {
            let (options, (device, backend)) = (cpu().context(context), cpu().backend().unwrap());
            backend.load(model.program(), options.limits(context, device).unwrap()).unwrap().memory()
        };
        assert_eq!(memory(1 << 20), memory(512));
    }
}

#[test]
fn a_file_that_would_run_wrongly_is_refused_with_the_cause() {
    let second = || file("mamba2-2-groups");
    for (file, cause) in [
        (second().key("mamba2.ssm.group_count", 3_u32), "a divisor of the time_step_rank, 8"),
        (second().key("mamba2.ssm.time_step_rank", 6_u32), "a divisor of the inner_size, 32"),
        (second().key("mamba2.ssm.group_count", 4_u32), "ssm_in.weight has the shape"),
        (second().without("blk.1.ssm_conv1d.bias"), "lacks the tensor blk.1.ssm_conv1d.bias"),
        (file("mamba").key("mamba.ssm.state_size", 0_u32), "state_size is 0"),
        (file("mamba").key("mamba.ssm.conv_kernel", 3_u32), "ssm_conv1d.weight has the shape"),
    ] {
        let message = file.model().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
