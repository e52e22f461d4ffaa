//! How a model is loaded.

use std::iter;

use gruffle_core::{CacheTypes, Limits, PAGE_TOKENS, Program};

use crate::memory::Wishes;
use crate::scheduler::size_pools;
use crate::{CacheType, ChatTemplate, Device, Error, Model, Result, Tier};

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
    pub(crate) devices: Vec<Device>,
    pub(crate) tiers: Vec<Tier>,
    pub(crate) wishes: Wishes,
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
            devices: vec![Device::Auto],
            tiers: vec![Tier::Auto],
            wishes: Wishes::default(),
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
        self.devices([device])
    }

    /// The GPUs to split the layers over, in their order. Unless a [tensor split](Self::tensor_split) says
    /// otherwise, each gets layers in proportion to its free memory.
    pub fn devices(self, devices: impl IntoIterator<Item = Device>) -> Self {
        Self { devices: devices.into_iter().collect(), ..self }
    }

    /// Forces a tier of GPU kernels, and so a GPU that can run it. Default [`Tier::Auto`].
    pub fn tier(self, tier: Tier) -> Self {
        self.tiers([tier])
    }

    /// A tier for each of the [devices](Self::devices).
    pub fn tiers(self, tiers: impl IntoIterator<Item = Tier>) -> Self {
        Self { tiers: tiers.into_iter().collect(), ..self }
    }

    /// The most bytes to take on each GPU, the driver's included. Default: nearly all that are free.
    pub fn gpu_memory(mut self, bytes: usize) -> Self {
        self.wishes.gpu_memory = Some(bytes);
        self
    }

    /// Keeps the weights of the last so many layers on the GPUs, and those of the rest in host memory. With
    /// [`Device::Auto`], 0 is the CPU alone. Default: as many as fit.
    pub fn gpu_layers(mut self, layers: usize) -> Self {
        self.wishes.gpu_layers = Some(layers);
        self
    }

    /// Keeps the experts of at least the first so many layers in host memory. Default 0.
    pub fn cpu_experts(mut self, layers: usize) -> Self {
        self.wishes.cpu_experts = layers;
        self
    }

    /// The proportion in which the GPUs share the layers, such as `[3.0, 1.0]`.
    pub fn tensor_split(mut self, shares: impl IntoIterator<Item = f64>) -> Self {
        self.wishes.tensor_split = Some(shares.into_iter().collect());
        self
    }

    /// Whether long steps stream the weights in host memory through the GPU, for which those are held twice.
    /// Default true.
    pub fn streaming(mut self, streaming: bool) -> Self {
        self.wishes.no_streaming = !streaming;
        self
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
            // A running sequence holds a page of its own.
            let (least, most) =
                (context.max(sequences.saturating_mul(PAGE_TOKENS)), context.saturating_mul(sequences));
            let tokens = self.cache_tokens.unwrap_or(
                (GPU.server_cache_tokens >> times)
                    .min(most)
                    .max(least.min(GPU.server_cache_tokens).max(context)),
            );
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
