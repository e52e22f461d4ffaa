//! From options to the sizes that back ends allocate for.

use std::iter;

use gruffle_core::{Limits, PAGE_TOKENS, Program};

use crate::scheduler::size_pools;
use crate::{Device, Error, Model, Options, Result};

/// Longer contexts cost memory that most uses never touch, so they must be asked for.
const DEFAULT_CONTEXT: usize = 8192;
/// A row of logits can be half a megabyte.
const MAX_OUTPUTS: usize = 256;
/// Room for a default penalty window and some biases in each draw. The host makes draws that need more.
const ADJUSTMENTS_PER_SEQUENCE: usize = 256;
/// Keeps every position and cache row within the 32 bits that devices count them in.
const MAX_CACHE_TOKENS: usize = 1 << 28;
/// Far beyond what pays, and few enough to plan for.
const MAX_STEP_TOKENS: usize = 1 << 20;

/// Where a plan stops lowering the defaults.
const FEWEST_SERVER_SEQUENCES: usize = 4;
const SHORTEST_STEP: usize = 512;

/// The defaults that depend on the device.
struct Defaults {
    step_tokens: usize,
    server_sequences: usize,
    server_cache_tokens: usize,
}

const GPU: Defaults = Defaults { step_tokens: 4096, server_sequences: 64, server_cache_tokens: 65_536 };
const CPU: Defaults = Defaults { step_tokens: 512, server_sequences: 8, server_cache_tokens: 16_384 };

impl Options {
    /// The model's program for this context and these types of cache.
    pub(crate) fn program(&self, model: &Model) -> Result<Program> {
        let context = self.context_within(model.trained_context());
        Ok(model.program_for(context)?.into_owned().with_cache_types(self.cache_types)?)
    }

    /// These options, and then with a GPU server's default sequences and cache halved again and again.
    pub(crate) fn with_fewer_sequences(&self, trained: usize) -> Vec<Self> {
        let has_defaults = self.serving && (self.sequences.is_none() || self.cache_tokens.is_none());
        let halvings =
            if has_defaults { (GPU.server_sequences / FEWEST_SERVER_SEQUENCES).ilog2() } else { 0 };
        let halved = (1..=halvings).map(|times| {
            let sequences = self.sequences.unwrap_or(GPU.server_sequences >> times);
            let context = self.context_within(trained);
            // Each running sequence needs a page, and none more than a context.
            let needed = sequences.saturating_mul(PAGE_TOKENS).min(GPU.server_cache_tokens).max(context);
            let shared = (GPU.server_cache_tokens >> times).min(context.saturating_mul(sequences));
            let tokens = self.cache_tokens.unwrap_or(shared.max(needed));
            self.clone().sequences(sequences).cache_tokens(tokens)
        });
        iter::once(self.clone()).chain(halved).collect()
    }

    /// These options, and then with a GPU's default step halved again and again.
    pub(crate) fn with_shorter_steps(&self) -> Vec<Self> {
        let halvings = if self.step_tokens.is_none() { (GPU.step_tokens / SHORTEST_STEP).ilog2() } else { 0 };
        let halved = (1..=halvings).map(|times| self.clone().step_tokens(GPU.step_tokens >> times));
        iter::once(self.clone()).chain(halved).collect()
    }

    fn context_within(&self, trained: usize) -> usize {
        match self.context {
            None => trained.min(DEFAULT_CONTEXT),
            Some(0) => trained,
            Some(tokens) => tokens,
        }
    }

    /// What a back end must allocate for, given the context that the model was trained for.
    #[doc(hidden)]
    pub fn limits(&self, trained: usize, device: Device) -> Result<Limits> {
        let invalid = |sentence: String| Err(Error::Invalid(sentence));
        let context = self.context_within(trained);
        let defaults = if device == Device::Cpu { CPU } else { GPU };
        let step = self.step_tokens.unwrap_or(defaults.step_tokens).min(self.step_cap);
        let sequences = self.sequences.unwrap_or(if self.serving { defaults.server_sequences } else { 1 });
        if step == 0 || sequences == 0 {
            return invalid("the number of sequences and the tokens of a step must be at least 1".into());
        }
        let unshared = context.div_ceil(PAGE_TOKENS).saturating_mul(sequences);
        let pages = match self.cache_tokens {
            Some(tokens) if tokens < context => {
                return invalid(format!("a cache of {tokens} tokens cannot hold a context of {context}"));
            }
            Some(tokens) => tokens.div_ceil(PAGE_TOKENS),
            None if self.serving => {
                unshared.min(defaults.server_cache_tokens.max(context).div_ceil(PAGE_TOKENS))
            }
            None => unshared,
        };
        if pages > MAX_CACHE_TOKENS / PAGE_TOKENS {
            return invalid(format!(
                "a context of {context} tokens needs a KV cache beyond the limit of {MAX_CACHE_TOKENS} in all"
            ));
        }
        // A running sequence holds a page of its own.
        let sequences = sequences.min(pages);
        let tokens = step.min(context * sequences).min(pages * PAGE_TOKENS);
        if tokens > MAX_STEP_TOKENS {
            return invalid(format!("a step of {tokens} tokens is beyond the limit of {MAX_STEP_TOKENS}"));
        }
        let outputs = if self.scoring { tokens } else { sequences.min(tokens) }.min(MAX_OUTPUTS);
        let adjustments = ADJUSTMENTS_PER_SEQUENCE * sequences.min(MAX_OUTPUTS);
        Ok(Limits {
            tokens,
            sequences,
            outputs,
            context,
            pages,
            window_pages: pages,
            slots: sequences,
            adjustments,
        })
    }

    /// The same, with the window pages and the slots that suit `program`.
    #[doc(hidden)]
    pub fn limits_for(&self, program: &Program, trained: usize, device: Device) -> Result<Limits> {
        Ok(size_pools(self.limits(trained, device)?, program, self.prefix_reuse))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(options: Options, trained: usize, device: Device) -> [usize; 4] {
        let limits = options.limits(trained, device).unwrap();
        [limits.context, limits.tokens, limits.outputs, limits.pages]
    }

    #[test]
    fn defaults_follow_the_model_and_the_device() {
        let (options, gpu) = (Options::default, Device::Cuda(0));
        assert_eq!(sizes(options(), 131_072, gpu), [8192, 4096, 1, 128]);
        assert_eq!(sizes(options(), 2048, Device::Cpu), [2048, 512, 1, 32]);
        assert_eq!(sizes(options().context(0), 131_072, gpu), [131_072, 4096, 1, 2048]);
        assert_eq!(sizes(options().context(100).sequences(3), 2048, gpu), [100, 300, 3, 6]);
        assert_eq!(sizes(options().context(512).scoring(), 2048, gpu), [512, 512, 256, 8]);
        assert_eq!(sizes(options().step_tokens(1).scoring(), 64, gpu), [64, 1, 1, 1]);
        assert_eq!(sizes(options().serving(), 131_072, gpu), [8192, 4096, 256, 1024]);
        assert_eq!(sizes(options().serving().context(0), 131_072, gpu), [131_072, 4096, 256, 2048]);
        assert_eq!(sizes(options().serving(), 128, Device::Cpu), [128, 512, 256, 16]);
    }

    #[test]
    fn impossible_sizes_are_errors() {
        let options = Options::default;
        for (options, cause) in [
            (options().sequences(0), "at least 1"),
            (options().step_tokens(0), "at least 1"),
            (options().context(1 << 21).step_tokens(usize::MAX), "a step of 2097152 tokens"),
            (options().cache_tokens(100), "100 tokens cannot hold a context of 2048"),
            (options().context(usize::MAX).sequences(usize::MAX), "beyond the limit"),
        ] {
            assert!(options.limits(2048, Device::Cpu).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
