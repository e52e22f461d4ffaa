//! How a model is loaded.

use gruffle_core::CacheTypes;

use super::cache_type::CacheType;
use super::device::{Device, Tier};
use super::speculation::Speculation;
use crate::chat::ChatTemplate;
use crate::model::{DraftModel, Model, Pooling, Projector};

/// The longest default context of a model that takes each text in one step, whose memory grows with it.
const MAX_WHOLE_TEXT: usize = 8192;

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
    pub(crate) overrides: PlacementOverrides,
    pub(crate) threads: Option<usize>,
    pub(crate) fusion: bool,
    pub(crate) prefix_reuse: bool,
    pub(crate) deterministic: bool,
    pub(crate) chat_template: Option<ChatTemplate>,
    pub(crate) cache_types: CacheTypes,
    pub(crate) context: Option<usize>,
    pub(crate) sequences: Option<usize>,
    pub(crate) cache_tokens: Option<usize>,
    pub(crate) step_tokens: Option<usize>,
    pub(crate) step_cap: usize,
    pub(crate) scoring: bool,
    pub(crate) serving: bool,
    pub(crate) speculations: Vec<Speculation>,
    pub(crate) draft_model: Option<DraftModel>,
    pub(crate) draft_tokens: usize,
    /// The tokens that a benchmark keeps in each round of speculation, whatever was drafted.
    pub(crate) set_acceptance: Option<f64>,
    /// What the model needs of a step, if it embeds or reranks.
    pub(crate) embedding: Option<EmbeddingNeeds>,
    /// The model's own, which a plan makes room for.
    pub(crate) projector: Option<Projector>,
}

/// What an embedding model or a reranker needs of a step.
#[derive(Clone, Copy, Debug)]
pub struct EmbeddingNeeds {
    pub whole_texts: bool,
    pub output_per_token: bool,
    /// Whether the model's layers share one KV cache, so that long steps cost little memory.
    pub is_encoder: bool,
}

/// The options that override the memory plan. Each is explained at the function that sets it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlacementOverrides {
    pub gpu_layers: Option<usize>,
    pub cpu_experts: usize,
    pub expert_cache: Option<usize>,
    pub tensor_split: Option<Vec<f64>>,
    pub gpu_memory: Option<usize>,
    pub gpu_margin: Option<usize>,
    pub least_context: usize,
    pub no_streaming: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            devices: vec![Device::Auto],
            tiers: vec![Tier::Auto],
            overrides: PlacementOverrides::default(),
            threads: None,
            fusion: true,
            deterministic: false,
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
            speculations: vec![Speculation::Auto],
            draft_model: None,
            draft_tokens: 7,
            set_acceptance: None,
            embedding: None,
            projector: None,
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
        self.overrides.gpu_memory = Some(bytes);
        self
    }

    /// Keeps the weights of the last so many layers on the GPUs, and those of the rest in host memory. With
    /// [`Device::Auto`], 0 is the CPU alone. Default: as many as fit.
    pub fn gpu_layers(mut self, layers: usize) -> Self {
        self.overrides.gpu_layers = Some(layers);
        self
    }

    /// Keeps the experts of at least the first so many layers in host memory. Default 0.
    pub fn cpu_experts(mut self, layers: usize) -> Self {
        self.overrides.cpu_experts = layers;
        self
    }

    /// The most bytes of a GPU's cache for experts that lie in host memory. With 0 there is none, and the CPU computes
    /// whole layers of experts. Default: all the room that is left, unless [`Self::cpu_experts`] is set.
    pub fn expert_cache(mut self, bytes: usize) -> Self {
        self.overrides.expert_cache = Some(bytes);
        self
    }

    /// The proportion in which the GPUs share the layers, such as `[3.0, 1.0]`.
    pub fn tensor_split(mut self, shares: impl IntoIterator<Item = f64>) -> Self {
        self.overrides.tensor_split = Some(shares.into_iter().collect());
        self
    }

    /// Whether long steps stream the weights in host memory through the GPU, for which those are held twice.
    /// Default true.
    pub fn streaming(mut self, streaming: bool) -> Self {
        self.overrides.no_streaming = !streaming;
        self
    }

    /// Threads of the CPU back end. Default: one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The most tokens in a sequence; 0 is all that the model was trained for.
    ///
    /// The default is that if it fits the free memory, and else the longest that does. Weights leave the GPUs
    /// before it falls below 8,192, or 32,768 for [`serving`](Self::serving).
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

    /// The most tokens that a step computes. Default 4,096 on a GPU, or 16,384 for an encoder, and 512 on the CPU.
    pub fn step_tokens(self, tokens: usize) -> Self {
        Self { step_tokens: Some(tokens), ..self }
    }

    /// Whether a prompt skips the start that an earlier request left in the cache. Default true.
    pub fn prefix_reuse(self, prefix_reuse: bool) -> Self {
        Self { prefix_reuse, ..self }
    }

    /// Whether a request's logits must have the same bits alone, in any batch, in any chunks, from the prefix cache and
    /// with speculation, on one device. This costs speed, most of all on a GPU. Default false.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Which drafters speculative decoding uses. Default [`Speculation::Auto`].
    pub fn speculation(self, speculation: Speculation) -> Self {
        self.speculations([speculation])
    }

    /// Several kinds of drafter, of which each request takes the most promising in each step.
    pub fn speculations(self, kinds: impl IntoIterator<Item = Speculation>) -> Self {
        Self { speculations: kinds.into_iter().filter(|&kind| kind != Speculation::Off).collect(), ..self }
    }

    /// A smaller model or a head, which drafts for [speculative decoding](Speculation) in place of any head in the
    /// model's file.
    pub fn draft_model(self, model: impl Into<DraftModel>) -> Self {
        Self { draft_model: Some(model.into()), ..self }
    }

    /// The most tokens in a draft, of which more than 63 count as 63. Default 7.
    pub fn draft_tokens(self, tokens: usize) -> Self {
        Self { draft_tokens: tokens, ..self }
    }

    /// Replaces the model's own chat template.
    pub fn chat_template(self, template: ChatTemplate) -> Self {
        Self { chat_template: Some(template), ..self }
    }

    /// Makes room for up to 256 rows of logits in a step, which speeds up [`Engine::score`](crate::Engine::score)
    /// and [`Request::prompt_logprobs`](crate::Request::prompt_logprobs). Default: one row for each sequence.
    pub fn scoring(self) -> Self {
        Self { scoring: true, ..self }
    }

    /// Takes a server's defaults, and [`scoring`](Self::scoring) with them.
    ///
    /// On a GPU, 256 sequences then share a cache of 262,144 tokens, and on the CPU 8 share 16,384. The cache holds at
    /// least one context. The memory plan lowers both numbers before it moves any weight off the GPUs.
    pub fn serving(self) -> Self {
        Self { serving: true, ..self.scoring() }
    }

    /// The options as a model can take them. One that embeds draws no tokens, and has defaults of its own.
    pub(crate) fn suited_to(self, model: &Model) -> Self {
        let Some(pooling) = model.pooling() else {
            return Self { projector: model.projector().cloned(), ..self };
        };
        let needs = EmbeddingNeeds {
            whole_texts: model.takes_whole_texts(),
            output_per_token: pooling == Pooling::None,
            is_encoder: model.program().looks_ahead(),
        };
        let context = self.context.or(needs.whole_texts.then(|| model.trained_context().min(MAX_WHOLE_TEXT)));
        let positions = model.program().coordinates_on(0).unwrap_or(usize::MAX);
        Self {
            embedding: Some(needs),
            context: context.map(|tokens| tokens.min(positions)),
            prefix_reuse: self.prefix_reuse && !needs.whole_texts,
            serving: false,
            speculations: Vec::new(),
            draft_model: None,
            ..self
        }
    }

    /// Whether a kind of drafter is asked for by name, or by `Auto`.
    pub(crate) fn wants(&self, kind: Speculation) -> bool {
        self.speculations.iter().any(|&given| given == kind || given == Speculation::Auto)
    }

    /// Whether drafts are asked for, and not just left to `Auto`.
    pub(crate) fn demand_drafts(&self) -> bool {
        let is_asked_for = self.speculations != [Speculation::Auto]
            || self.draft_model.is_some()
            || self.set_acceptance.is_some();
        is_asked_for && !self.speculations.is_empty() && self.draft_tokens > 0
    }

    /// Whether running on the CPU alone would go against these options.
    pub(crate) fn demand_a_gpu(&self) -> bool {
        let PlacementOverrides { gpu_layers, tensor_split, .. } = &self.overrides;
        let is_named = self.devices != [Device::Auto] || self.tiers != [Tier::Auto];
        is_named || tensor_split.is_some() || gpu_layers.is_some_and(|layers| layers > 0)
    }
}
