//! What each op computes.

use super::ids::{CacheId, RopeId, StateId, Value, WeightId};
use super::shapes::*;

/// One operation. Op i of a program writes `Value(i)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// The embedding lookup: the table's row for each token.
    Embed { table: WeightId },
    /// A learned position embedding: the table's row for each token's [coordinate](crate::Coordinates) on an axis.
    EmbedAt { table: WeightId, axis: usize },
    /// One run of the columns of each token's [given row](crate::Extras::given). A token that has none takes its row
    /// of `otherwise`, or else zeros.
    Given { run: Runs, otherwise: Option<Value> },
    /// The hidden state that a [head](super::Head) is given for each token.
    Input,
    /// RMSNorm: x * gain / sqrt(mean(x^2) + epsilon)
    RmsNorm { x: Value, gain: WeightId, epsilon: f32 },
    /// LayerNorm: (x - mean(x)) * gain / sqrt(variance(x) + epsilon) + bias
    LayerNorm { x: Value, gain: WeightId, bias: WeightId, epsilon: f32 },
    /// The dot product of x with each row of the weight.
    Matmul { x: Value, weight: WeightId },
    /// The product of each head of x with a matrix of its own. The weight has those one after another.
    HeadMatmul { x: Value, weight: WeightId, heads: usize },
    /// a + b
    Add { a: Value, b: Value },
    /// x + bias, which is the same for every row.
    Bias { x: Value, bias: WeightId },
    /// x * factor
    Scale { x: Value, factor: f32 },
    /// cap * tanh(x / cap)
    SoftCap { x: Value, cap: f32 },
    /// min(max(x, least), most), which keeps a NaN.
    Clamp { x: Value, least: f32, most: f32 },
    /// A gated linear unit, such as SwiGLU: activation(gate) * up
    Glu { gate: Value, up: Value, activation: Activation },
    /// RoPE: rotates each head's pairs by angles in proportion to the token's coordinates.
    Rope { x: Value, rope: RopeId },
    /// Attention over the paged KV cache. It stores k and v, and then attends from q to the sequence's positions up
    /// to the [last that it sees](crate::Span::last_seen). `sinks` has an attention sink for each head: a score that
    /// takes part in the softmax but has no value.
    Attention { q: Value, k: Value, v: Value, sinks: Option<WeightId>, cache: CacheId },
    /// Attention with cross-layer KV sharing: attends from q to what an earlier `Attention` has stored. A head's
    /// may have fewer query heads than the cache's shape says.
    SharedAttention { q: Value, cache: CacheId },
    /// Multi-head latent attention (MLA) in its absorbed form. It stores k, and attends as `Attention` does, with k's
    /// latent as the value. So each head's result lies in the latent space too.
    LatentAttention { q: LatentHeads, k: LatentHeads, cache: CacheId },
    /// Stores k and v in a head's cache, and has a result of no columns. Numbers beyond f16 are no error here, and
    /// leave the step's rows of that cache undefined, since they can only spoil drafts. For latent attention, v
    /// is the latent and k the rest of the key.
    StoreKv { k: Value, v: Value, cache: CacheId },
    /// An RMS norm of each group of columns. The gain has a row for each group.
    GroupNorm { x: Value, gain: WeightId, epsilon: f32 },
    /// A causal depthwise convolution: bias + the dot product of a channel's row of the weight with its latest
    /// inputs, the oldest first, and then the SiLU of that if `silu` is set. The state holds the inputs before the
    /// newest.
    Conv { x: Value, weight: WeightId, bias: WeightId, silu: bool, state: StateId },
    /// Mamba's selective scan. With step = softplus(dt + dt_bias), a channel's state h becomes h * exp(step * a) +
    /// step * x * b, and its result is dot(h, c) + d * x.
    Scan { inputs: ScanInputs, weights: ScanWeights<WeightId>, shape: Scan, state: StateId },
    /// The gated delta rule. With q and k at length one, a channel's state h first decays to
    /// h * exp(a * softplus(dt + dt_bias)), and then becomes h + sigmoid(beta) * (v - dot(h, k)) * k. Its result
    /// is dot(h, q) / sqrt(key_size).
    Delta { inputs: DeltaInputs, weights: DeltaWeights<WeightId>, shape: Delta, state: StateId },
    /// Top-k routing of a mixture of experts (MoE): chooses the experts with the highest scores, the first of
    /// equals. A row has their numbers, the best first, and then their shares. If a logit is not finite, the
    /// numbers still name experts and the shares are NaN.
    Route { logits: Value, weights: RouteWeights, scoring: Scoring, experts: Experts, groups: ExpertGroups },
    /// The grouped GEMM of an MoE. For each expert that `route` chose, in its order, it gives the product of x with
    /// that expert's matrix, plus its row of the bias. x has one input for them all, or one for each.
    ExpertMatmul { x: Value, route: Value, weight: WeightId, bias: Option<WeightId>, experts: Experts },
    /// Each chosen expert's part of x, times that expert's factor.
    ExpertScale { x: Value, route: Value, factors: WeightId },
    /// The sum of the chosen experts' parts of x, each times its share.
    Combine { x: Value, route: Value },
    /// Keeps some of the columns.
    Columns { x: Value, runs: Runs },
    /// The columns of a, and then those of b.
    Concat { a: Value, b: Value },
    /// Makes each output's row of [its share](crate::Batch::pooled_rows) of its span's rows.
    Pool { x: Value, reduction: Reduction },
    /// Keeps the rows of the tokens whose logits are needed.
    SelectOutputs { x: Value },
    /// A placeholder for an op that another device computes: see [`split`](crate::split).
    Elsewhere,
}

/// The weights that an op reads, sorted by how back ends hold them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OpWeights {
    /// An embedding table or the matrix of a matmul, which stays quantized.
    pub matrix: Option<WeightId>,
    /// Gains, biases and other small weights, which are dequantized to f32 at load.
    pub small: Vec<WeightId>,
}

impl Op {
    /// The values that this op reads.
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Op::Embed { .. } | Op::EmbedAt { .. } | Op::Input | Op::Elsewhere => vec![],
            Op::Given { otherwise, .. } => Vec::from_iter(otherwise),
            Op::LayerNorm { x, .. } | Op::Clamp { x, .. } | Op::Pool { x, .. } => vec![x],
            Op::StoreKv { k, v, .. } => vec![k, v],
            Op::RmsNorm { x, .. } | Op::GroupNorm { x, .. } | Op::Matmul { x, .. } => vec![x],
            Op::Bias { x, .. } | Op::Scale { x, .. } | Op::SoftCap { x, .. } => vec![x],
            Op::Rope { x, .. } | Op::Conv { x, .. } | Op::SelectOutputs { x } => vec![x],
            Op::Columns { x, .. } | Op::Route { logits: x, .. } | Op::SharedAttention { q: x, .. } => vec![x],
            Op::ExpertMatmul { x, route, .. }
            | Op::ExpertScale { x, route, .. }
            | Op::Combine { x, route } => vec![x, route],
            Op::Add { a, b } | Op::Concat { a, b } => vec![a, b],
            Op::HeadMatmul { x, .. } => vec![x],
            Op::LatentAttention { q, k, .. } => vec![q.latent, q.rope, k.latent, k.rope],
            Op::Glu { gate, up, .. } => vec![gate, up],
            Op::Attention { q, k, v, .. } => vec![q, k, v],
            Op::Scan { inputs: ScanInputs { x, dt, b, c }, .. } => vec![x, dt, b, c],
            Op::Delta { inputs: DeltaInputs { q, k, v, dt, beta }, .. } => vec![q, k, v, dt, beta],
        }
    }

    /// The weights that this op reads. The small ones come in the order in which the op names them.
    pub fn weights(&self) -> OpWeights {
        let small = |small| OpWeights { matrix: None, small };
        match *self {
            Op::Embed { table: matrix }
            | Op::Matmul { weight: matrix, .. }
            | Op::HeadMatmul { weight: matrix, .. } => OpWeights { matrix: Some(matrix), small: vec![] },
            Op::ExpertMatmul { weight, bias, .. } => {
                OpWeights { matrix: Some(weight), small: Vec::from_iter(bias) }
            }
            Op::RmsNorm { gain, .. } | Op::GroupNorm { gain, .. } => small(vec![gain]),
            Op::LayerNorm { gain, bias, .. } => small(vec![gain, bias]),
            Op::EmbedAt { table, .. } => small(vec![table]),
            Op::Bias { bias, .. } => small(vec![bias]),
            Op::Attention { sinks, .. } => small(Vec::from_iter(sinks)),
            Op::Conv { weight, bias, .. } => small(vec![weight, bias]),
            Op::Scan { weights: ScanWeights { a, dt_bias, d }, .. } => small(vec![a, dt_bias, d]),
            Op::Delta { weights: DeltaWeights { a, dt_bias }, .. } => small(vec![a, dt_bias]),
            Op::Route { weights: RouteWeights { bias, gain }, .. } => small(vec![bias, gain]),
            Op::ExpertScale { factors, .. } => small(vec![factors]),
            Op::Add { .. }
            | Op::Scale { .. }
            | Op::SoftCap { .. }
            | Op::Glu { .. }
            | Op::Rope { .. }
            | Op::Given { .. }
            | Op::Clamp { .. }
            | Op::Concat { .. }
            | Op::Pool { .. }
            | Op::Input
            | Op::StoreKv { .. }
            | Op::SharedAttention { .. }
            | Op::LatentAttention { .. }
            | Op::Combine { .. }
            | Op::Columns { .. }
            | Op::SelectOutputs { .. }
            | Op::Elsewhere => OpWeights::default(),
        }
    }

    /// The state that this op advances, if it is recurrent.
    pub fn state(mut self) -> Option<StateId> {
        self.memories().1.copied()
    }

    /// The KV cache that this op reads, and the recurrent state that it advances.
    pub(super) fn memories(&mut self) -> (Option<&mut CacheId>, Option<&mut StateId>) {
        match self {
            Op::Attention { cache, .. }
            | Op::SharedAttention { cache, .. }
            | Op::LatentAttention { cache, .. }
            | Op::StoreKv { cache, .. } => (Some(cache), None),
            Op::Conv { state, .. } | Op::Scan { state, .. } | Op::Delta { state, .. } => (None, Some(state)),
            _ => (None, None),
        }
    }
}
