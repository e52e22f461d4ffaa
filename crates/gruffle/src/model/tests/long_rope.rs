//! LongRoPE against transformers. The fixtures' 80 tokens just fit the original context of `phi3-short`, and are
//! one too many for that of `phi3-long`.

use gruffle_core::Reference;

use super::architectures::Expected;
use super::{File, VOCABULARY, cpu, mean_divergence};
use crate::{Engine, Logprobs, Request, Sampling, Update};

/// Engines with a context far beyond the original one: the CPU, and the reference, which queues a step ahead.
fn engines(file: &File) -> [Engine; 2] {
    let model = file.model().unwrap();
    let options = || cpu().context(256).sequences(2).step_tokens(30).scoring();
    [Engine::new(&model, options()), Engine::with_backend(&model, options(), &Reference)].map(Result::unwrap)
}

fn updates(engine: &mut Engine, request: Request) -> Vec<Update> {
    engine.generate(request.ignore_end_tokens(true)).unwrap().map(Result::unwrap).collect()
}

/// The divergence of the last positions' distributions from transformers'.
fn divergence<'a>(expected: &Expected, rows: impl IntoIterator<Item = &'a Logprobs>) -> f64 {
    let by_token = |row: &Logprobs| {
        let mut top = row.top.clone();
        top.sort_by_key(|&(token, _)| token);
        top.into_iter().map(|(_, logprob)| f64::from(logprob))
    };
    let actual = Vec::from_iter(rows.into_iter().flat_map(by_token));
    let recorded = &expected.log_probabilities;
    mean_divergence(&recorded[recorded.len() - actual.len()..], &actual, VOCABULARY).abs()
}

#[test]
fn the_length_of_the_text_chooses_the_factors_whatever_the_context() {
    for name in ["phi3-short", "phi3-long"] {
        let expected = Expected::of(name);
        let file = File::open(name);
        for file in [file.clone(), file.without("phi3.rope.scaling.attn_factor")] {
            for mut engine in engines(&file) {
                let request = Request::tokens(&*expected.tokens).prompt_logprobs(VOCABULARY);
                let update = updates(&mut engine, request.logprobs(VOCABULARY).max_tokens(1)).remove(0);
                let error =
                    divergence(&expected, update.prompt_logprobs[74..].iter().chain(&update.logprobs));
                assert!(error < 1e-4, "{name} is {error} off");
            }
        }
    }
}

#[test]
fn a_reply_that_crosses_the_boundary_goes_on_with_the_long_factors_everywhere() {
    let expected = Expected::of("phi3-long");
    let (&last, prompt) = expected.tokens.split_last().unwrap();
    let forced = Sampling { bias: [(last, 1e4)].into(), ..Sampling::greedy() };
    for mut engine in engines(&File::open("phi3-long")) {
        // This short sequence shares the steps, and offers its page of the same tokens.
        engine.submit(Request::tokens(&prompt[..65]).max_tokens(14).ignore_end_tokens(true)).unwrap();
        let request = Request::tokens(prompt).sampling(forced.clone()).logprobs(VOCABULARY).max_tokens(2);
        let error = divergence(&expected, &updates(&mut engine, request)[1].logprobs);
        assert!(error < 1e-4, "{error}");
    }
}

#[test]
fn long_factors_without_their_boundary_are_refused() {
    let file = File::open("phi3-long").without("phi3.rope.scaling.original_context_length");
    assert!(file.model().unwrap_err().to_string().contains("original_context_length"));
}
