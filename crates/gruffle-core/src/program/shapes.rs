//! The settings, inputs and weights that ops take.

use crate::CacheTypes;

use super::{Value, WeightId};
use crate::Paging;

/// The function that a gated linear unit applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// x / (1 + exp(-x))
    Silu,
    /// x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2
    Gelu,
    /// max(x, 0). A value that gates itself so gives the squared ReLU.
    Relu,
    /// 1 / (1 + exp(-x))
    Sigmoid,
    /// x, which makes the unit a plain product.
    Identity,
    /// gpt-oss's unit: g * sigmoid(1.702 * g) with g = min(x, 7). It multiplies clamp(up, -7, 7) + 1, not up.
    ClampedSilu,
}

impl Activation {
    /// What the op tests call a gated unit with this function.
    pub fn unit_name(self) -> &'static str {
        match self {
            Self::Silu => "glu",
            Self::Gelu => "gelu_gate",
            Self::Relu => "relu_gate",
            Self::Sigmoid => "sigmoid_gate",
            Self::Identity => "multiply",
            Self::ClampedSilu => "clamped_gate",
        }
    }
}

/// Which two elements of a head turn together as pair i of n.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// 2i and 2i + 1.
    Adjacent,
    /// i and n + i.
    Halves,
}

/// A rotary position embedding. The model has folded any scaling into the frequencies.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Elements in a head. Those beyond the turning pairs pass unchanged.
    pub head_size: usize,
    /// Radians per position, for each pair that turns.
    pub frequencies: Vec<f64>,
    /// Multiplies the sines and cosines.
    pub magnitude: f32,
    /// Which elements form a pair.
    pub pairing: Pairing,
}

/// The shape of an attention layer, and so of its KV cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Query heads. Head h reads key and value head h / (heads / kv_heads).
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a head.
    pub head_size: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// If set, a token sees only this many positions, its own included.
    pub window: Option<usize>,
    /// How its keys and values are stored.
    pub types: CacheTypes,
}

impl Attention {
    /// With the usual scale, one over the root of the head size, no window, and a cache of f16.
    pub fn new(heads: usize, kv_heads: usize, head_size: usize) -> Self {
        let scale = (head_size as f32).sqrt().recip();
        Self { heads, kv_heads, head_size, scale, window: None, types: CacheTypes::F16 }
    }

    /// Which page table the layer goes by.
    pub fn paging(self) -> Paging {
        if self.window.is_some() { Paging::Window } else { Paging::Whole }
    }

    /// The first position that the token at `position` sees.
    pub fn first_seen(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The widths of the queries, the keys and the values.
    pub fn widths(self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_size)
    }
}

/// The shape of a selective scan. In Mamba-1 each channel is a head, and there is one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scan {
    /// Runs of channels that share a time step and their weights.
    pub heads: usize,
    /// Channels in a head.
    pub head_size: usize,
    /// Elements in each channel's state.
    pub state_size: usize,
    /// Head h reads group h / (heads / groups) of `b` and `c`.
    pub groups: usize,
}

/// What a scan reads for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanInputs {
    /// A number for each channel.
    pub x: Value,
    /// Each head's time step, before its bias and the softplus.
    pub dt: Value,
    /// For each group, how much of the input each element of the state takes in.
    pub b: Value,
    /// For each group, how much of each element goes into the result.
    pub c: Value,
}

/// A scan's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanWeights<W> {
    /// Each head's negative rates of decay: one for each element of the state, or one for all.
    pub a: W,
    /// Added to each head's `dt`.
    pub dt_bias: W,
    /// For each head, how much of the input goes straight into the result.
    pub d: W,
}

/// The shape of a gated delta rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delta {
    /// Value heads, each with a state of `key_size` numbers for each of its channels.
    pub heads: usize,
    /// Query and key heads. Head h reads the one numbered h % key_heads, unlike in attention.
    pub key_heads: usize,
    /// Elements in a query or a key.
    pub key_size: usize,
    /// Channels in a value head.
    pub value_size: usize,
}

impl Delta {
    /// Added to the squared length of a query or a key, before it is brought to length one.
    pub const EPSILON: f32 = 1e-6;
}

/// What a gated delta rule reads for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaInputs {
    /// For each key head, what to read from the state. Only its direction counts.
    pub q: Value,
    /// For each key head, where to write. Only its direction counts.
    pub k: Value,
    /// For each channel, what to write.
    pub v: Value,
    /// Each head's time step, before its bias and the softplus.
    pub dt: Value,
    /// How strongly each head writes, before the sigmoid.
    pub beta: Value,
}

/// A gated delta rule's weights, each with a number for each head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaWeights<W> {
    /// The negative rate of decay.
    pub a: W,
    /// Added to `dt`.
    pub dt_bias: W,
}

/// Which columns to keep: `length` of each `period`, from `start` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Runs {
    pub start: usize,
    pub length: usize,
    pub period: usize,
}

/// The shape of a mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// How many each token goes through.
    pub chosen: usize,
}

/// How a router's logits become scores, and the chosen experts' scores their shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scoring {
    /// The scores are the logits, and the shares their softmax among the chosen.
    Softmax,
    /// The scores are the logits' sigmoids, and so are the shares.
    Sigmoid,
    /// The same, but the shares are divided by their sum.
    NormalisedSigmoid,
}

/// A router's weights, each with a number for each expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteWeights<W = WeightId> {
    /// Added to the score for the choice, but not for the share.
    pub bias: W,
    /// Multiplies the share.
    pub gain: W,
}
