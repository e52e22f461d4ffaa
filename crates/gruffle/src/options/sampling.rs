//! How a request's tokens are chosen.

use std::collections::BTreeMap;

use gruffle_gguf::Metadata;

use super::chain::Stage;
use crate::error::{Error, Result};

/// The most bytes in all of DRY's breakers, which each draw looks for.
const MAX_BREAKER_BYTES: usize = 4096;

/// How tokens are drawn, in this order: bias, penalties, DRY, top-k, top-p, min-p, XTC, temperature.
///
/// The built-in defaults are llama.cpp's. To change one setting and keep those that a model's file recommends,
/// start from [`Model::sampling`](crate::Model::sampling).
///
/// ```
/// let mut sampling = gruffle::Sampling::default();
/// sampling.temperature = 0.3;
/// sampling.seed = Some(7);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 takes the likeliest token. Default 0.8.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all. Default 40.
    pub top_k: u32,
    /// Keeps the fewest tokens whose probabilities add up to this. Default 0.95.
    pub top_p: f32,
    /// Keeps tokens with at least this share of the largest probability. Default 0.05.
    pub min_p: f32,
    /// Divides a recent token's positive logit and multiplies its negative one. Default 1.
    pub repeat_penalty: f32,
    /// Subtracted from a recent token's logit for each time that it occurs. Default 0.
    pub frequency_penalty: f32,
    /// Subtracted once from a recent token's logit. Default 0.
    pub presence_penalty: f32,
    /// How many of the last tokens count as recent. Default 64.
    pub penalty_window: usize,
    /// Whether the prompt's tokens can count as recent, or only the reply's. Default true.
    pub penalize_prompt: bool,
    /// DRY's penalty on a token that extends a repeat of the allowed length; 0 turns DRY off. Default 0.
    pub dry_multiplier: f32,
    /// The factor by which DRY's penalty grows with each further token of a repeat. Default 1.75.
    pub dry_base: f32,
    /// The shortest repeat whose extension DRY penalizes, in tokens. Default 2.
    pub dry_allowed_length: usize,
    /// How many of the last tokens, of prompt and reply, DRY searches for repeats. Default 64.
    pub dry_window: usize,
    /// The texts that no repeat reaches across. Default: a newline, `:`, `"` and `*`.
    pub dry_breakers: Vec<String>,
    /// The share of draws in which XTC drops the likeliest tokens; 0 turns it off. Default 0.
    pub xtc_probability: f32,
    /// Of the tokens with at least this probability, XTC keeps only the least likely. Default 0.1.
    pub xtc_threshold: f32,
    /// Added to these tokens' logits. Minus infinity bans a token.
    pub bias: BTreeMap<u32, f32>,
    /// Makes the draws repeatable. Without one, each request gets a fresh seed.
    pub seed: Option<u64>,
    /// The chain that was applied, or nothing if it has the usual order.
    pub(crate) order: Vec<Stage>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, ..Self::greedy() }
    }
}

impl Sampling {
    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            penalty_window: 64,
            penalize_prompt: true,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_window: 64,
            dry_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            bias: BTreeMap::new(),
            seed: None,
            order: Vec::new(),
        }
    }

    /// Checks that each setting is within its range.
    pub fn check(&self) -> Result<()> {
        let demand = |name: &str, value: f32, within: bool, range: &str| match within && value.is_finite() {
            true => Ok(()),
            false => Err(Error::Invalid(format!("{name} must be {range}, not {value}"))),
        };
        demand("the temperature", self.temperature, self.temperature >= 0.0, "0 or more")?;
        demand("top-p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1")?;
        demand("min-p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1")?;
        demand("the repeat penalty", self.repeat_penalty, self.repeat_penalty > 0.0, "above 0")?;
        demand("the frequency penalty", self.frequency_penalty, true, "a finite number")?;
        demand("the presence penalty", self.presence_penalty, true, "a finite number")?;
        let Self { dry_multiplier, dry_base, xtc_probability, xtc_threshold, .. } = *self;
        demand("DRY's multiplier", dry_multiplier, dry_multiplier >= 0.0, "0 or more")?;
        demand("DRY's base", dry_base, dry_base >= 1.0 || dry_multiplier == 0.0, "1 or more")?;
        demand("XTC's probability", xtc_probability, (0.0..=1.0).contains(&xtc_probability), "from 0 to 1")?;
        demand("XTC's threshold", xtc_threshold, (0.0..=1.0).contains(&xtc_threshold), "from 0 to 1")?;
        if self.dry_breakers.iter().map(|breaker| breaker.len().max(1)).sum::<usize>() > MAX_BREAKER_BYTES {
            return Err(Error::Invalid(format!("DRY's breakers may have {MAX_BREAKER_BYTES} bytes in all")));
        }
        let mut biases = self.bias.values().filter(|&&bias| bias != f32::NEG_INFINITY);
        biases.try_for_each(|&bias| demand("a logit bias", bias, true, "finite or minus infinity"))
    }

    /// Follows a sampler chain in llama.cpp's names: it takes the chain's order, and turns off each stage that the
    /// chain leaves out. Fails, and changes nothing, if a name is unknown or comes twice.
    ///
    /// A stage that gruffle lacks, such as `typ_p`, may be named, since it is off until its own setting is given.
    pub fn apply_chain<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let chain = Stage::chain(names)?;
        for stage in Stage::ALL.into_iter().filter(|stage| !chain.contains(stage)) {
            match stage {
                Stage::Penalties => {
                    (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) = (1.0, 0.0, 0.0);
                }
                Stage::Dry => self.dry_multiplier = 0.0,
                Stage::TopK => self.top_k = 0,
                Stage::TopP => self.top_p = 1.0,
                Stage::MinP => self.min_p = 0.0,
                Stage::Xtc => self.xtc_probability = 0.0,
                Stage::Temperature => self.temperature = 1.0,
            }
        }
        self.order = if chain.is_sorted() { Vec::new() } else { chain };
        Ok(())
    }

    /// The stages that can change a draw, in their order. One that was turned on after a chain left it out comes
    /// before those that usually follow it.
    pub(crate) fn stages(&self) -> Vec<Stage> {
        let mut stages = self.order.clone();
        for stage in Stage::ALL.into_iter().filter(|stage| !self.order.contains(stage)) {
            stages.insert(stages.iter().position(|&other| other > stage).unwrap_or(stages.len()), stage);
        }
        stages.retain(|&stage| self.uses(stage));
        stages
    }

    /// Takes on a file's `general.sampling.*` keys. Returns a sentence for each key that it could not follow.
    pub(crate) fn apply_metadata(&mut self, metadata: &Metadata) -> Vec<String> {
        let keys = metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix(KEY_PREFIX)?, value)));
        let mut keys: Vec<_> = keys.collect();
        // The chain turns stages off, so it must come after their values.
        keys.sort_by_key(|&(name, _)| name == "sequence");
        let mut faults = Vec::new();
        for (name, value) in keys {
            let mut changed = self.clone();
            match changed.apply_key(metadata, name).and_then(|()| changed.check()) {
                Ok(()) => *self = changed,
                Err(cause) => {
                    faults.push(format!("the model's {KEY_PREFIX}{name} of {value} is not applied: {cause}"))
                }
            }
        }
        faults
    }

    fn apply_key(&mut self, metadata: &Metadata, name: &str) -> Result<()> {
        let key = format!("{KEY_PREFIX}{name}");
        let number = || metadata.require::<f32>(&key);
        match name {
            "temp" => self.temperature = number()?,
            // The cast turns a negative count into 0, and both keep all tokens.
            "top_k" => self.top_k = number()? as u32,
            "top_p" => self.top_p = number()?,
            "min_p" => self.min_p = number()?,
            "penalty_repeat" => self.repeat_penalty = number()?,
            "penalty_present" => self.presence_penalty = number()?,
            "penalty_freq" => self.frequency_penalty = number()?,
            "penalty_last_n" => {
                self.penalty_window = metadata.require::<i64>(&key)?.try_into().unwrap_or(usize::MAX)
            }
            "sequence" => {
                let names = metadata.require::<&str>(&key)?.split([';', ',']).map(str::trim);
                let names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
                if !names.is_empty() {
                    self.apply_chain(names)?;
                }
            }
            "xtc_probability" => self.xtc_probability = number()?,
            "xtc_threshold" => self.xtc_threshold = number()?,
            "mirostat" if number()? == 0.0 => {}
            // These only tune Mirostat.
            "mirostat_tau" | "mirostat_eta" => {}
            _ => return Err(Error::Invalid("gruffle has no such setting".into())),
        }
        Ok(())
    }

    /// Whether any penalty can change a draw.
    pub(crate) fn penalizes(&self) -> bool {
        self.uses(Stage::Penalties)
    }

    /// Whether a stage can change a draw under these settings.
    fn uses(&self, stage: Stage) -> bool {
        match stage {
            Stage::Penalties => {
                let penalties = (self.repeat_penalty, self.frequency_penalty, self.presence_penalty);
                penalties != (1.0, 0.0, 0.0) && self.penalty_window > 0
            }
            Stage::Dry => self.dry_multiplier > 0.0 && self.dry_window > 0,
            // No two tokens can both reach a threshold above a half.
            Stage::Xtc => self.xtc_probability > 0.0 && self.xtc_threshold <= 0.5,
            Stage::TopK => self.top_k > 0,
            Stage::TopP => self.top_p < 1.0,
            Stage::MinP => self.min_p > 0.0,
            Stage::Temperature => self.temperature != 1.0,
        }
    }
}

const KEY_PREFIX: &str = "general.sampling.";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_turns_off_what_it_leaves_out_and_needs_the_host_only_if_its_order_matters() {
        let chained = |temperature, chain: &str| {
            let mut settings = Sampling { temperature, ..Sampling::default() };
            settings.apply_chain(chain.split(' ')).map(|()| settings).map_err(|error| error.to_string())
        };
        let whole = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature";
        assert_eq!(chained(0.8, whole), Ok(Sampling::default()));
        let only_top_k = Sampling { temperature: 0.8, top_k: 40, ..Sampling::greedy() };
        assert_eq!(chained(0.8, "top-k infill temp"), Ok(only_top_k));
        assert_eq!(chained(0.8, "m"), Ok(Sampling { temperature: 1.0, min_p: 0.05, ..Sampling::greedy() }));
        for (temperature, expected) in [(0.0, true), (1.0, true), (0.8, false)] {
            let stages = chained(temperature, "temperature top_p").unwrap().stages();
            assert_eq!(Stage::suit_a_device(&stages, temperature == 0.0), expected);
        }
        let turned_on = Sampling { top_k: 9, ..chained(0.8, "temperature top_p").unwrap() };
        assert_eq!(turned_on.stages(), [Stage::TopK, Stage::Temperature, Stage::TopP]);
        for (chain, cause) in [("top_p p", "once"), ("mirostat", "mirostat")] {
            assert!(chained(0.8, chain).unwrap_err().contains(cause), "{chain}");
        }
    }

    #[test]
    fn a_file_sets_what_it_can_and_the_rest_is_reported() {
        let mut metadata = Metadata::new();
        metadata.insert("general.sampling.sequence", "penalties;top_k;top_p;temperature");
        for (name, value) in [("temp", 0.5), ("min_p", 0.1), ("top_p", 7.0), ("penalty_repeat", 1.5_f32)] {
            metadata.insert(format!("{KEY_PREFIX}{name}"), value);
        }
        for (name, value) in [("top_k", 20), ("penalty_last_n", -1), ("mirostat", 2), ("xtc_probability", 0)]
        {
            metadata.insert(format!("{KEY_PREFIX}{name}"), value);
        }
        let mut settings = Sampling::default();
        let faults = settings.apply_metadata(&metadata);
        let stated = Sampling { temperature: 0.5, top_k: 20, min_p: 0.0, ..Sampling::default() };
        assert_eq!(settings, Sampling { repeat_penalty: 1.5, penalty_window: usize::MAX, ..stated });
        assert!(matches!(&faults[..], [a, b] if a.contains("top_p of 7") && b.contains("mirostat of 2")));
    }

    #[test]
    fn settings_out_of_range_are_named() {
        let good = Sampling::default;
        for (settings, cause) in [
            (Sampling { temperature: f32::NAN, ..good() }, "temperature"),
            (Sampling { top_p: 1.5, ..good() }, "top-p"),
            (Sampling { min_p: -0.1, ..good() }, "min-p"),
            (Sampling { repeat_penalty: 0.0, ..good() }, "repeat"),
            (Sampling { dry_multiplier: 1.0, dry_base: 0.5, ..good() }, "base"),
            (Sampling { dry_breakers: vec![String::new(); 5000], ..good() }, "4096 bytes"),
            (Sampling { xtc_probability: 1.5, ..good() }, "XTC"),
            (Sampling { bias: [(1, f32::INFINITY)].into(), ..good() }, "bias"),
        ] {
            assert!(settings.check().unwrap_err().to_string().contains(cause));
        }
    }
}
