//! How a model is loaded.

use gruffle_core::{CacheTypes, Limits, PAGE_TOKENS, Program};

use crate::scheduler::size_pools;
use crate::{CacheType, ChatTemplate, Device, Error, Result, Tier};

/// Longer contexts cost memory that most uses never touch, so they must be asked for.
const DEFAULT_CONTEXT: usize = 8192;
/// A row of logits can be half a megabyte.
const MAX_OUTPUTS: usize = 256;
/// Room for a default penalty window and some biases in each draw. The host makes draws that need more.
const ADJUSTMENTS_PER_SEQUENCE: usize = 256;
/// Keeps every position and cache row within the 32 bits that devices count them in.
const MAX_CACHE_TOKENS: usize = 1 << 28;

/// The defaults that depend on the device.
struct Defaults {
    step_tokens: usize,
    server_sequences: usize,
    server_cache_tokens: usize,
}

const GPU: Defaults = Defaults { step_tokens: 4096, server_sequences: 64, server_cache_tokens: 65_536 };
const CPU: Defaults = Defaults { step_tokens: 512, server_sequences: 8, server_cache_tokens: 16_384 };

/// How an [`Engine`](crate::Engine) loads its model. The defaults serve one request at a time, quickly.
///
/// ```
/// use gruffle::{Device, Options};
///
/// let options = Options::default().device(Device::Cpu).context(2048).sequences(4);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) device: Device,
    pub(crate) tier: Tier,
    pub(crate) threads: Option<usize>,
    pub(crate) fusion: bool,
    pub(crate) prefix_reuse: bool,
    pub(crate) chat_template: Option<ChatTemplate>,
    pub(crate) cache_types: CacheTypes,
    context: Option<usize>,
    sequences: Option<usize>,
    cache_tokens: Option<usize>,
    step_tokens: Option<usize>,
    step_cap: usize,
    scoring: bool,
    serving: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            tier: Tier::Auto,
            threads: None,
            fusion: true,
            prefix_reuse: true,
            chat_template: None,
            cache_types: CacheTypes::F16,
            context: None,
            sequences: None,
            cache_tokens: None,
            step_tokens: None,
            step_cap: usize::MAX,
            scoring: false,
            serving: false,
        }
    }
}

impl Options {
    /// Where the model runs. Default [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Forces a tier of GPU kernels, and so a GPU that can run it. Default [`Tier::Auto`].
    pub fn tier(self, tier: Tier) -> Self {
        Self { tier, ..self }
    }

    /// Threads of the CPU back end. Default: one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The most tokens in a sequence; 0 is all that the model was trained for. Default: that, up to 8,192.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// How many requests run at once; later ones wait. Default 1.
    pub fn sequences(self, sequences: usize) -> Self {
        Self { sequences: Some(sequences), ..self }
    }

    /// The size of the KV cache that the sequences share, which is at least the context. When it is full,
    /// the newest requests wait. Default: a whole context for each sequence.
    pub fn cache_tokens(self, tokens: usize) -> Self {
        Self { cache_tokens: Some(tokens), ..self }
    }

    /// How the KV cache holds keys and values. Default [`CacheType::F16`] for both.
    pub fn cache_types(self, keys: CacheType, values: CacheType) -> Self {
        Self { cache_types: CacheTypes { keys: keys.internal(), values: values.internal() }, ..self }
    }

    /// The most tokens that a step computes. Default 4,096 on a GPU and 512 on the CPU.
    pub fn step_tokens(self, tokens: usize) -> Self {
        Self { step_tokens: Some(tokens), ..self }
    }

    /// Whether a prompt skips the start that an earlier request left in the cache. Default true.
    pub fn prefix_reuse(self, prefix_reuse: bool) -> Self {
        Self { prefix_reuse, ..self }
    }

    /// Replaces the model's own chat template.
    pub fn chat_template(self, template: ChatTemplate) -> Self {
        Self { chat_template: Some(template), ..self }
    }

    /// Whether the GPU fuses ops.
    #[doc(hidden)]
    pub fn fusion(self, fusion: bool) -> Self {
        Self { fusion, ..self }
    }

    /// Caps the step, whether it is given or the device's default.
    #[doc(hidden)]
    pub fn step_tokens_at_most(self, step_cap: usize) -> Self {
        Self { step_cap, ..self }
    }

    /// Makes room for many rows of logits in a step.
    #[doc(hidden)]
    pub fn scoring(self) -> Self {
        Self { scoring: true, ..self }
    }

    /// Defaults to many sequences that share a cache of moderate size, and makes room to score their prompts.
    #[doc(hidden)]
    pub fn serving(self) -> Self {
        Self { serving: true, ..self.scoring() }
    }

    /// What a back end must allocate for, given the context that the model was trained for.
    #[doc(hidden)]
    pub fn limits(&self, trained: usize, device: Device) -> Result<Limits> {
        let invalid = |sentence: String| Err(Error::Invalid(sentence));
        let context = match self.context {
            None => trained.min(DEFAULT_CONTEXT),
            Some(0) => trained,
            Some(tokens) => tokens,
        };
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
        let outputs = if self.scoring { tokens } else { sequences.min(tokens) }.min(MAX_OUTPUTS);
        let adjustments = ADJUSTMENTS_PER_SEQUENCE * sequences.min(MAX_OUTPUTS);
        // A sequence's own state, and snapshots of its prompt and its answer. One more lets a snapshot be replaced.
        let slots = if self.prefix_reuse { 3 * sequences + 1 } else { sequences };
        Ok(Limits { tokens, sequences, outputs, context, pages, window_pages: pages, slots, adjustments })
    }

    /// The same, with no more pages and slots than `program` has use for.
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
            (options().cache_tokens(100), "100 tokens cannot hold a context of 2048"),
            (options().context(usize::MAX).sequences(usize::MAX), "beyond the limit"),
        ] {
            assert!(options.limits(2048, Device::Cpu).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
