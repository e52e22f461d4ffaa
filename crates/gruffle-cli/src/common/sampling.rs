//! The flags that say how tokens are drawn.

use anyhow::{Context, Result, ensure};
use gruffle::{Sampling, Tokenizer};

use super::input::{parse_limit, unescape};

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The most tokens in an answer; -1 is until the model ends it or the context is full
    #[arg(short = 'n', long = "predict", alias = "n-predict", value_name = "N", default_value = "-1", value_parser = parse_limit)]
    pub max_tokens: usize,
    /// 0 takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, alias = "temperature", value_name = "X")]
    temp: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "N", value_parser = parse_limit)]
    top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities add up to X [default: the model's, or 0.95]
    #[arg(long, value_name = "X")]
    top_p: Option<f32>,
    /// Keep tokens with at least X times the largest probability [default: the model's, or 0.05]
    #[arg(long, value_name = "X")]
    min_p: Option<f32>,
    /// Above 1, makes recent tokens less likely [default: the model's, or 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Subtracted from a recent token's logit for each time that it occurs [default: 0]
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// Subtracted once from a recent token's logit [default: 0]
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// How many tokens count as recent; -1 is all [default: the model's, or 64]
    #[arg(long, value_name = "N", value_parser = parse_limit)]
    repeat_last_n: Option<usize>,
    /// DRY's penalty on a token that extends a repeat; 0 turns DRY off [default: 0]
    #[arg(long, value_name = "X")]
    dry_multiplier: Option<f32>,
    /// The factor by which that grows with each token of the repeat [default: 1.75]
    #[arg(long, value_name = "X")]
    dry_base: Option<f32>,
    /// The shortest repeat whose extension DRY penalizes [default: 2]
    #[arg(long, value_name = "N")]
    dry_allowed_length: Option<usize>,
    /// How many of the last tokens DRY searches; -1 is all [default: 64]
    #[arg(long, value_name = "N", value_parser = parse_limit)]
    dry_penalty_last_n: Option<usize>,
    /// A text that no repeat reaches across, or none; may be repeated [default: \n : " *]
    #[arg(long, value_name = "TEXT")]
    dry_sequence_breaker: Vec<String>,
    /// The share of draws in which XTC drops the likeliest tokens [default: the model's, or 0]
    #[arg(long, value_name = "X")]
    xtc_probability: Option<f32>,
    /// Of the tokens this likely, XTC keeps only the least likely [default: the model's, or 0.1]
    #[arg(long, value_name = "X")]
    xtc_threshold: Option<f32>,
    /// The stages to run, in order [default: penalties;dry;top_k;top_p;min_p;xtc;temperature]
    #[arg(long, value_name = "NAME;..", overrides_with = "sampler_seq")]
    samplers: Option<String>,
    /// The same with a letter for each stage [default: edkpmxt]
    #[arg(long, alias = "sampling-seq", value_name = "LETTERS")]
    sampler_seq: Option<String>,
    /// Add to a token's logit, as in 15043+1 or 15043-inf; may be repeated
    #[arg(short, long, value_name = "ID+X", value_parser = parse_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Never draw an end token
    #[arg(long)]
    ignore_eos: bool,
    /// Makes an answer repeatable; -1 is random
    #[arg(short, long, value_name = "N", default_value_t = -1)]
    seed: i128,
}

impl SamplingFlags {
    /// Checks that each flag is within its range, which needs no model.
    pub fn check(&self) -> gruffle::Result<()> {
        let mut sampling = self.with_values(Sampling::default());
        sampling.check()?;
        self.chain().map_or(Ok(()), |names| sampling.apply_chain(names))
    }

    /// Changes the settings whose flags were given, once those have passed the [check](Self::check).
    pub fn apply(&self, sampling: Sampling, tokenizer: &Tokenizer) -> Sampling {
        let mut sampling = self.with_values(sampling);
        if self.ignore_eos {
            sampling.bias.extend(tokenizer.ends().iter().map(|&token| (token, f32::NEG_INFINITY)));
        }
        if let Some(names) = self.chain() {
            sampling.apply_chain(names).expect("the chain was checked");
        }
        sampling
    }

    /// Checks what only the vocabulary can tell, so that a server does not refuse every request for it.
    pub fn check_tokens(&self, tokenizer: &Tokenizer) -> Result<()> {
        let size = tokenizer.vocabulary_size();
        self.logit_bias.iter().try_for_each(|&(token, _)| {
            ensure!(
                (token as usize) < size,
                "--logit-bias names token {token}, beyond the vocabulary of {size}"
            );
            Ok(())
        })
    }

    fn chain(&self) -> Option<Vec<&str>> {
        match (&self.samplers, &self.sampler_seq) {
            (Some(names), _) => {
                Some(names.split([';', ',']).map(str::trim).filter(|it| !it.is_empty()).collect())
            }
            (None, letters) => Some(letters.as_ref()?.matches(|_| true).collect()),
        }
    }

    fn with_values(&self, mut sampling: Sampling) -> Sampling {
        for (setting, flag) in [
            (&mut sampling.temperature, self.temp),
            (&mut sampling.top_p, self.top_p),
            (&mut sampling.min_p, self.min_p),
            (&mut sampling.repeat_penalty, self.repeat_penalty),
            (&mut sampling.frequency_penalty, self.frequency_penalty),
            (&mut sampling.presence_penalty, self.presence_penalty),
            (&mut sampling.dry_multiplier, self.dry_multiplier),
            (&mut sampling.dry_base, self.dry_base),
            (&mut sampling.xtc_probability, self.xtc_probability),
            (&mut sampling.xtc_threshold, self.xtc_threshold),
        ] {
            *setting = flag.unwrap_or(*setting);
        }
        if let Some(count) = self.top_k {
            sampling.top_k = count.try_into().unwrap_or(0);
        }
        sampling.penalty_window = self.repeat_last_n.unwrap_or(sampling.penalty_window);
        sampling.dry_allowed_length = self.dry_allowed_length.unwrap_or(sampling.dry_allowed_length);
        sampling.dry_window = self.dry_penalty_last_n.unwrap_or(sampling.dry_window);
        if !self.dry_sequence_breaker.is_empty() {
            let breakers = self.dry_sequence_breaker.iter().filter(|&text| text != "none");
            sampling.dry_breakers = breakers.map(|text| unescape(text)).collect();
        }
        for &(token, bias) in &self.logit_bias {
            *sampling.bias.entry(token).or_default() += bias;
        }
        sampling.seed = (self.seed != -1).then_some(self.seed as u64);
        sampling
    }
}

fn parse_bias(text: &str) -> Result<(u32, f32)> {
    let (token, bias) = text.split_at(text.find(['+', '-']).context("it must be like 15043+1 or 15043-1")?);
    Ok((token.parse()?, bias.parse()?))
}
