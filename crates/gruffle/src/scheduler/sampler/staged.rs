//! Sampling one stage after another, for the chains that a device does not have: with DRY or XTC, or reordered.

use std::sync::Arc;

use gruffle_core::{LogitAdjustment, SampleParams, split_mix};

use super::dry;
use crate::options::{Sampling, Stage};
use crate::tokenizer::Tokenizer;

/// The parameters that leave a distribution as it is.
const NEUTRAL: SampleParams = {
    let mut params = SampleParams::GREEDY;
    params.temperature = 1.0;
    params
};

/// A chain that the host runs. Each filter sets the logits that it drops to minus infinity.
pub struct StagedChain {
    stages: Vec<Stage>,
    /// DRY looks for its breakers in the spelling of tokens.
    tokenizer: Arc<Tokenizer>,
}

impl StagedChain {
    /// The chain of these settings, or `None` if a device can run it.
    pub fn new(settings: &Sampling, tokenizer: &Arc<Tokenizer>) -> Option<Self> {
        let stages = settings.stages();
        let suits_a_device = Stage::suit_a_device(&stages, settings.temperature == 0.0);
        (!suits_a_device).then(|| Self { stages, tokenizer: Arc::clone(tokenizer) })
    }

    /// Draws the token that follows `text`.
    pub fn sample(
        &self,
        settings: &Sampling,
        params: &SampleParams,
        text: &[u32],
        logits: &mut [f32],
    ) -> u32 {
        let last = text[text.len() - 1];
        SampleParams { adjustments: params.adjustments.clone(), ..NEUTRAL }.adjust(logits, last);
        for stage in &self.stages {
            match stage {
                Stage::Penalties => {
                    let unbiased = params.adjustments.iter().map(|&it| LogitAdjustment { bias: 0.0, ..it });
                    SampleParams { adjustments: unbiased.collect(), ..params.clone() }.adjust(logits, last);
                }
                Stage::Dry => dry::penalize(settings, &self.tokenizer, text, logits),
                Stage::TopK => filter(&SampleParams { top_k: params.top_k, ..NEUTRAL }, logits),
                Stage::TopP => filter(&SampleParams { top_p: params.top_p, ..NEUTRAL }, logits),
                Stage::MinP => filter(&SampleParams { min_p: params.min_p, ..NEUTRAL }, logits),
                Stage::Xtc if coin(params.key) < settings.xtc_probability => {
                    exclude_top_choices(settings.xtc_threshold, logits);
                }
                Stage::Xtc => {}
                Stage::Temperature if params.temperature == 0.0 => {
                    return SampleParams::GREEDY.sample(logits, last);
                }
                Stage::Temperature => {
                    let top = largest(logits);
                    logits.iter_mut().for_each(|logit| *logit = (*logit - top) / params.temperature);
                }
            }
        }
        SampleParams { key: params.key, ..NEUTRAL }.sample(logits, last)
    }
}

fn filter(params: &SampleParams, logits: &mut [f32]) {
    let threshold = params.threshold(logits, largest(logits));
    logits.iter_mut().filter(|logit| **logit < threshold).for_each(|logit| *logit = f32::NEG_INFINITY);
}

/// XTC: of the tokens whose probability reaches the threshold, drops all but the least likely.
fn exclude_top_choices(threshold: f32, logits: &mut [f32]) {
    let top = largest(logits);
    let mass: f32 = logits.iter().map(|logit| (logit - top).exp()).sum();
    let likely =
        logits.iter().copied().filter(|logit| logit.is_finite() && (logit - top).exp() >= threshold * mass);
    let kept = likely.fold(top, f32::min);
    logits.iter_mut().filter(|logit| **logit > kept).for_each(|logit| *logit = f32::NEG_INFINITY);
}

/// A uniform number below one. Its index is beyond every token's, so it is independent of the Gumbel noise.
fn coin(key: u64) -> f32 {
    (split_mix(key, 1 << u32::BITS) >> 40) as f32 / (1 << 24) as f32
}

fn largest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::MIN, f32::max)
}

#[cfg(test)]
mod tests {
    use super::super::Sampler;
    use super::*;
    use crate::model::synthetic::hollow;

    const PROBABILITIES: [f32; 5] = [0.05, 0.5, 0.25, 0.15, 0.05];

    /// A thousand draws by stages, and the same by the definition that devices follow.
    fn draws(settings: Sampling) -> (Vec<u32>, Vec<u32>) {
        let tokenizer = Arc::new(Tokenizer::from_metadata(hollow("tiny:f32").metadata()).unwrap());
        let chain = StagedChain { stages: settings.stages(), tokenizer };
        let sampler = Sampler::new(Sampling { seed: Some(1), ..settings.clone() });
        let draw = |index| {
            let (params, logits) = (sampler.draw(index, &[1, 1]), PROBABILITIES.map(f32::ln));
            let staged = chain.sample(&settings, &params, &[1, 1, 2], &mut logits.clone());
            (staged, params.sample(&mut logits.clone(), 2))
        };
        (0..1000).map(draw).unzip()
    }

    fn counts(settings: Sampling) -> [usize; 5] {
        let (tokens, _) = draws(settings);
        [0, 1, 2, 3, 4].map(|token| tokens.iter().filter(|&&drawn| drawn == token).count())
    }

    #[test]
    fn the_usual_order_draws_what_a_device_does() {
        let bias = [(0, 1.0), (1, 0.5)].into();
        let penalized = Sampling { repeat_penalty: 1.3, frequency_penalty: 0.2, bias, ..Sampling::default() };
        let (staged, usual) = draws(Sampling { top_k: 4, top_p: 0.8, min_p: 0.27, ..penalized });
        assert!(staged == usual && staged.iter().any(|&token| token != staged[0]));
    }

    #[test]
    fn a_filter_after_the_temperature_sees_the_sharper_distribution() {
        let mut settings = Sampling { temperature: 0.5, top_p: 0.7, ..Sampling::greedy() };
        assert!(counts(settings.clone())[2] > 150);
        settings.apply_chain(["temperature", "top_p"]).unwrap();
        assert_eq!(counts(settings), [0, 1000, 0, 0, 0]);
    }

    #[test]
    fn xtc_keeps_the_least_likely_token_above_its_threshold_as_often_as_it_is_told() {
        let xtc = |xtc_probability, xtc_threshold| Sampling {
            xtc_probability,
            xtc_threshold,
            ..Sampling::greedy()
        };
        assert_eq!(counts(xtc(1.0, 0.1)), [0, 0, 0, 1000, 0]);
        assert_eq!(counts(xtc(1.0, 0.3)), [0, 1000, 0, 0, 0]);
        assert_eq!(counts(Sampling { top_k: 2, ..xtc(1.0, 0.3) }), [0, 0, 1000, 0, 0]);
        assert!(matches!(counts(xtc(0.3, 0.2)), [0, 650..750, 250..350, 0, 0]));
        assert!(matches!(
            counts(Sampling { temperature: 1.0, ..xtc(1.0, 0.1) }),
            [150..250, 0, 0, 550..650, 150..250]
        ));
    }
}
