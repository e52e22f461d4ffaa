//! The flags that say how tokens are drawn.

use gruffle::Sampling;

use super::input::parse_limit;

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
    /// Makes an answer repeatable; -1 is random
    #[arg(short, long, value_name = "N", default_value_t = -1)]
    seed: i128,
}

impl SamplingFlags {
    /// Checks that each flag is within its range, which needs no model.
    pub fn check(&self) -> gruffle::Result<()> {
        self.apply(Sampling::default()).check()
    }

    /// Changes the settings whose flags were given.
    pub fn apply(&self, mut sampling: Sampling) -> Sampling {
        for (setting, flag) in [
            (&mut sampling.temperature, self.temp),
            (&mut sampling.top_p, self.top_p),
            (&mut sampling.min_p, self.min_p),
            (&mut sampling.repeat_penalty, self.repeat_penalty),
            (&mut sampling.frequency_penalty, self.frequency_penalty),
            (&mut sampling.presence_penalty, self.presence_penalty),
        ] {
            *setting = flag.unwrap_or(*setting);
        }
        if let Some(count) = self.top_k {
            sampling.top_k = count.try_into().unwrap_or(0);
        }
        sampling.penalty_window = self.repeat_last_n.unwrap_or(sampling.penalty_window);
        sampling.seed = (self.seed != -1).then_some(self.seed as u64);
        sampling
    }
}
