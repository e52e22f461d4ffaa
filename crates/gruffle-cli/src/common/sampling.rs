//! The flags that say how tokens are drawn.

use gruffle::Sampling;

use super::input::parse_limit;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The most tokens in an answer; -1 is until the model ends it or the context is full
    #[arg(short = 'n', long = "predict", alias = "n-predict", value_name = "N", default_value = "-1", value_parser = parse_limit)]
    pub max_tokens: usize,
    /// 0 takes the likeliest token
    #[arg(long, alias = "temperature", value_name = "X", default_value_t = Sampling::default().temperature)]
    temp: f32,
    /// Keep the N likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N", default_value_t = Sampling::default().top_k as usize, value_parser = parse_limit)]
    top_k: usize,
    /// Keep the fewest tokens whose probabilities add up to X
    #[arg(long, value_name = "X", default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// Keep tokens with at least X times the largest probability
    #[arg(long, value_name = "X", default_value_t = Sampling::default().min_p)]
    min_p: f32,
    /// Above 1, makes recent tokens less likely
    #[arg(long, value_name = "X", default_value_t = Sampling::default().repeat_penalty)]
    repeat_penalty: f32,
    /// Subtracted from a recent token's logit for each time that it occurs
    #[arg(long, value_name = "X", default_value_t = Sampling::default().frequency_penalty)]
    frequency_penalty: f32,
    /// Subtracted once from a recent token's logit
    #[arg(long, value_name = "X", default_value_t = Sampling::default().presence_penalty)]
    presence_penalty: f32,
    /// How many tokens count as recent; -1 is all
    #[arg(long, value_name = "N", default_value_t = Sampling::default().penalty_window, value_parser = parse_limit)]
    repeat_last_n: usize,
    /// Makes an answer repeatable; -1 is random
    #[arg(short, long, value_name = "N", default_value_t = -1)]
    seed: i128,
}

impl SamplingFlags {
    pub fn settings(&self) -> gruffle::Result<Sampling> {
        let mut sampling = Sampling::default();
        sampling.temperature = self.temp;
        sampling.top_k = self.top_k.try_into().unwrap_or(0);
        sampling.top_p = self.top_p;
        sampling.min_p = self.min_p;
        sampling.repeat_penalty = self.repeat_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.presence_penalty = self.presence_penalty;
        sampling.penalty_window = self.repeat_last_n;
        sampling.seed = (self.seed != -1).then_some(self.seed as u64);
        sampling.check().map(|()| sampling)
    }
}
