//! The reference sampler against probabilities worked out on paper. Back ends are then held to that sampler.

use gruffle_core::{LogitAdjustment, SampleParams};

use crate::compare::distribution;

fn plain() -> SampleParams {
    SampleParams { temperature: 1.0, ..SampleParams::GREEDY }
}

const MASSES: [f64; 6] = [0.1, 0.4, 0.05, 0.25, 0.1, 0.1];

/// Draws from the logarithms of [`MASSES`], and expects tokens in proportion to `expected`.
#[track_caller]
fn assert_draws(draw: SampleParams, expected: [f64; 6]) {
    let tokens = (0..40_000).map(|index| {
        let mut logits = MASSES.map(|mass| mass.ln() as f32 + 3.0);
        SampleParams { key: SampleParams::key(1, index), ..draw.clone() }.sample(&mut logits, 0)
    });
    let total: f64 = expected.iter().sum();
    distribution(tokens, &expected.map(|mass| mass / total)).unwrap();
}

#[test]
fn draws_follow_the_softmax_at_each_temperature() {
    assert_draws(plain(), MASSES);
    assert_draws(SampleParams { temperature: 0.5, ..plain() }, MASSES.map(|mass| mass * mass));
    assert_draws(SampleParams { temperature: 2.0, ..plain() }, MASSES.map(f64::sqrt));
}

#[test]
fn each_filter_keeps_its_tokens_and_ties_stay_together() {
    let (best, two) = ([0.0, 1.0, 0.0, 0.0, 0.0, 0.0], [0.0, 0.4, 0.0, 0.25, 0.0, 0.0]);
    let with_ties = [0.1, 0.4, 0.0, 0.25, 0.1, 0.1];
    for (top_k, expected) in [(1, best), (2, two), (3, with_ties), (6, MASSES), (2000, MASSES)] {
        assert_draws(SampleParams { top_k, ..plain() }, expected);
    }
    for (top_p, expected) in [(0.0, best), (0.39, best), (0.41, two), (0.66, with_ties), (0.96, MASSES)] {
        assert_draws(SampleParams { top_p, ..plain() }, expected);
    }
    for (min_p, expected) in [(1.0, best), (0.6, two), (0.2, with_ties), (0.1, MASSES)] {
        assert_draws(SampleParams { min_p, ..plain() }, expected);
    }
}

#[test]
fn top_p_counts_what_top_k_left_and_ignores_the_temperature() {
    assert_draws(SampleParams { top_k: 2, top_p: 0.6, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    assert_draws(
        SampleParams { top_p: 0.5, temperature: 0.5, ..plain() },
        [0.0, 0.16, 0.0, 0.0625, 0.0, 0.0],
    );
}

#[test]
fn a_bias_scales_or_bans_a_token() {
    let adjust = |token, bias| LogitAdjustment { token, count: 0, bias };
    let adjustments = vec![adjust(1, f32::NEG_INFINITY), adjust(2, 4_f32.ln())];
    assert_draws(SampleParams { adjustments, ..plain() }, [0.1, 0.0, 0.2, 0.25, 0.1, 0.1]);
}
