//! Cases for drawing tokens. The logits are a table's rows, so every back end draws from the same numbers.

use gruffle_core::{
    LogitAdjustment, Program, ProgramBuilder, SampleParams, TensorType, Token, TokenMask, Want,
};

use crate::case::{Cases, Expect, Tolerance};
use crate::data::Random;
use crate::script::{Scenario, Script, Sequence, program};

fn plain() -> SampleParams {
    SampleParams { temperature: 1.0, ..SampleParams::GREEDY }
}

pub fn cases(cases: &mut Cases) {
    for (vocabulary, steps) in [(320, 32), (128_256, 3)] {
        for ties in [false, true] {
            for (name, draw) in draws(vocabulary as u32) {
                let description =
                    format!("{vocabulary} logits{}, {name}", if ties { " with ties" } else { "" });
                cases.add("sample", description, Tolerance::F32, move |random| {
                    let logits = logits(random, 4, vocabulary, ties);
                    keyed(random, &logits, vocabulary, &draw, steps, 8)
                });
            }
        }
    }
    cases.add("sample", "sampled tokens as inputs, steps in flight", Tolerance::F32, chained);
    cases.add("sample", "draws among spans that want logits or nothing", Tolerance::F32, |random| {
        let logits = logits(random, 16, 320, false);
        let program = lookup(random, &logits, 320);
        let mut script = Script::new(random, program);
        for (_, draw) in draws(320) {
            let several = Want::Tokens(vec![draw.clone(); 3]);
            let draw = || Want::Token(draw.clone());
            for (tokens, want) in [
                (3, Want::Logits(2)),
                (2, draw()),
                (4, Want::Nothing),
                (1, draw()),
                (1, Want::Logits(1)),
                (5, several),
            ] {
                script.span(&mut Sequence::default(), tokens, want);
            }
            script.step();
        }
        script.finish()
    });
    for (temperature, top_k) in [(1.0, 0), (0.7, 40)] {
        // Falling logits, so that top-k keeps the first.
        let logits: Vec<f32> = (1..=320).map(|rank| -(rank as f32).ln()).collect();
        let kept = |token: usize| f64::from(top_k == 0 || token < top_k as usize);
        let mass = |token: usize| kept(token) * f64::from(logits[token] / temperature).exp();
        let total: f64 = (0..320).map(mass).sum();
        let expect = Expect::Distribution((0..320).map(|token| mass(token) / total).collect());
        let description = format!("distribution at temperature {temperature}, top-k {top_k}");
        cases.add("sample", description, expect, move |random| {
            keyed(random, &logits, 320, &SampleParams { temperature, top_k, ..plain() }, 200, 64)
        });
    }
}

fn draws(vocabulary: u32) -> Vec<(&'static str, SampleParams)> {
    // Tokens 0 to 3 are the inputs, so one of them is also the last token.
    let adjust = |token, count, bias| LogitAdjustment { token, count, bias };
    let window = || (1..300).map(|token| adjust(token, token % 3, 0.0)).collect();
    let biases = || {
        let biases = [(0, f32::NEG_INFINITY), (2, -1.5), (319, 12.0), (vocabulary - 2, 12.0)];
        biases.map(|(token, bias)| adjust(token, 0, bias)).into()
    };
    let penalties =
        |draw| SampleParams { repeat_penalty: 1.1, frequency_penalty: 0.3, presence_penalty: 0.6, ..draw };
    // The masks are shorter than the larger vocabulary, and a wide one allows about half of what it covers.
    let mask = |words: Vec<u32>| Some(TokenMask(words.into()));
    let wide = || mask((1..4000_u32).map(|word| word.wrapping_mul(0x9e37_79b9)).collect());
    let narrow = || mask(vec![0b101, 0, 1 << 31, 0, 0, 0, 0, 0, 0, 1 << 31]);
    let filtered = || SampleParams { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, ..plain() };
    vec![
        ("greedy", SampleParams::GREEDY),
        ("temperature 1", plain()),
        ("temperature 0.01", SampleParams { temperature: 0.01, ..plain() }),
        ("top-k 1", SampleParams { top_k: 1, ..plain() }),
        ("top-k 40", SampleParams { top_k: 40, temperature: 20.0, ..plain() }),
        ("top-k 2000", SampleParams { top_k: 2000, temperature: 5.0, ..plain() }),
        ("top-p 0", SampleParams { top_p: 0.0, temperature: 5.0, ..plain() }),
        ("top-p 0.8", SampleParams { top_p: 0.8, temperature: 3.0, ..plain() }),
        ("min-p 0.05", SampleParams { min_p: 0.05, temperature: 5.0, ..plain() }),
        ("all filters", filtered()),
        ("bias", SampleParams { adjustments: biases(), top_k: 40, ..plain() }),
        ("greedy with bias", SampleParams { adjustments: biases(), ..SampleParams::GREEDY }),
        ("penalties", penalties(SampleParams { adjustments: window(), ..plain() })),
        (
            "penalties on the last token",
            penalties(SampleParams { adjustments: window(), penalize_last: true, ..plain() }),
        ),
        (
            "greedy, the last token alone penalised",
            penalties(SampleParams { penalize_last: true, ..SampleParams::GREEDY }),
        ),
        ("a wide mask", SampleParams { mask: wide(), ..filtered() }),
        ("greedy under a wide mask", SampleParams { mask: wide(), ..SampleParams::GREEDY }),
        ("top-p under a wide mask", SampleParams { mask: wide(), top_p: 0.8, temperature: 3.0, ..plain() }),
        (
            "top-k beyond a narrow mask, with bias",
            SampleParams { mask: narrow(), adjustments: biases(), top_k: 40, temperature: 20.0, ..plain() },
        ),
        ("logprobs of the drawn token", SampleParams { logprobs: Some(0), ..filtered() }),
        ("logprobs of 5", SampleParams { logprobs: Some(5), ..plain() }),
        ("logprobs of a forced token", SampleParams { logprobs: Some(1), forced: Some(77), ..plain() }),
        (
            "the most logprobs, under a mask, bias and penalties",
            penalties(SampleParams {
                logprobs: Some(SampleParams::MAX_LOGPROBS),
                mask: wide(),
                adjustments: biases(),
                penalize_last: true,
                ..filtered()
            }),
        ),
    ]
}

/// Rows in which tokens 0 to 3 are among the likeliest, so that adjusting them matters.
fn logits(random: &mut Random, rows: usize, vocabulary: usize, ties: bool) -> Vec<f32> {
    let mut logits = random.gaussian(rows * vocabulary, 2.5);
    for row in logits.chunks_mut(vocabulary) {
        let top = row.iter().copied().fold(f32::MIN, f32::max);
        row[..4].iter_mut().for_each(|logit| *logit = top + *logit / 8.0);
    }
    if ties {
        logits.iter_mut().for_each(|logit| *logit = logit.round());
    }
    logits
}

fn lookup(random: &mut Random, logits: &[f32], vocabulary: usize) -> Program {
    let mut b = ProgramBuilder::default();
    let x = b.embed(&random.tensor(TensorType::F32, vocabulary, logits));
    program(b, x)
}

/// Steps in which each sequence draws with a key of its own.
fn keyed(
    random: &mut Random,
    logits: &[f32],
    vocabulary: usize,
    draw: &SampleParams,
    steps: usize,
    sequences: usize,
) -> Scenario {
    let program = lookup(random, logits, vocabulary);
    let mut script = Script::new(random, program);
    let mut sequences = vec![Sequence::default(); sequences];
    for step in 0..steps {
        // The first step has one sequence, as a lone user's do.
        for sequence in sequences.iter_mut().take(if step == 0 { 1 } else { usize::MAX }) {
            let draw = SampleParams { key: script.random.bits(), ..draw.clone() };
            script.span(sequence, 1, Want::Token(draw));
        }
        script.step();
    }
    script.finish()
}

/// Sequences that change their order and their draw at each step, and continue from the token before.
fn chained(random: &mut Random) -> Scenario {
    let logits = logits(random, 320, 320, false);
    let program = lookup(random, &logits, 320);
    let mut script = Script::new(random, program);
    let draws = draws(320);
    let mut sequences: Vec<_> = (0..7).map(|id| (Sequence::default(), Token::Id(id))).collect();
    for step in 0..60 {
        script.random.shuffle(&mut sequences);
        sequences.truncate(7 - step / 9);
        for (index, (sequence, token)) in sequences.iter_mut().enumerate() {
            let draw = SampleParams {
                key: script.random.bits(),
                ..draws[script.random.below(draws.len())].1.clone()
            };
            script.span_of(sequence, vec![*token], Want::Token(draw));
            *token = Token::Sampled(index);
        }
        script.step();
    }
    script.finish()
}
