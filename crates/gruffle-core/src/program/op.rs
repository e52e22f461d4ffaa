//! What each op computes.

use super::*;

/// One operation. Op i of a program writes `Value(i)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// The table's row for each token.
    Embed { table: WeightId },
    /// x * gain / sqrt(mean(x^2) + epsilon)
    RmsNorm { x: Value, gain: WeightId, epsilon: f32 },
    /// The dot product of x with each row of the weight.
    Matmul { x: Value, weight: WeightId },
    /// a + b
    Add { a: Value, b: Value },
    /// x + bias, which is the same for every row.
    Bias { x: Value, bias: WeightId },
    /// x * factor
    Scale { x: Value, factor: f32 },
    /// cap * tanh(x / cap)
    SoftCap { x: Value, cap: f32 },
    /// activation(gate) * up
    Glu { gate: Value, up: Value, activation: Activation },
    /// Turns each head's pairs by the token's position.
    Rope { x: Value, rope: RopeId },
    /// Stores k and v in the cache, then attends from q to the sequence's positions up to its own. `sinks` has a
    /// score for each head, which takes part in the softmax but has no value.
    Attention { q: Value, k: Value, v: Value, sinks: Option<WeightId>, cache: CacheId },
    /// Attends from q to what an earlier `Attention` has stored.
    SharedAttention { q: Value, cache: CacheId },
    /// An RMS norm of each group of columns. The gain has a row for each group.
    GroupNorm { x: Value, gain: WeightId, epsilon: f32 },
    /// bias + the dot product of a channel's row of the weight with its latest inputs, the oldest first, and then
    /// the SiLU of that if `silu` is set. The state holds the inputs before the newest.
    Conv { x: Value, weight: WeightId, bias: WeightId, silu: bool, state: StateId },
    /// With step = softplus(dt + dt_bias), a channel's state h becomes h * exp(step * a) + step * x * b, and
    /// its result is dot(h, c) + d * x.
    Scan { inputs: ScanInputs, weights: ScanWeights<WeightId>, shape: Scan, state: StateId },
    /// The gated delta rule. With q and k at length one, a channel's state h first decays to
    /// h * exp(a * softplus(dt + dt_bias)), and then becomes h + sigmoid(beta) * (v - dot(h, k)) * k. Its result
    /// is dot(h, q) / sqrt(key_size).
    Delta { inputs: DeltaInputs, weights: DeltaWeights<WeightId>, shape: Delta, state: StateId },
    /// Chooses the experts with the highest scores, the first of equals. A row has their numbers, the best first,
    /// and then their shares. If a logit is not finite, the numbers still name experts and the shares are NaN.
    Route { logits: Value, weights: RouteWeights, scoring: Scoring, experts: Experts },
    /// For each expert that `route` chose, in its order: the product of x with that expert's matrix, plus its row
    /// of the bias. x has one input for them all, or one for each.
    ExpertMatmul { x: Value, route: Value, weight: WeightId, bias: Option<WeightId>, experts: Experts },
    /// Each chosen expert's part of x, times that expert's factor.
    ExpertScale { x: Value, route: Value, factors: WeightId },
    /// The sum of the chosen experts' parts of x, each times its share.
    Combine { x: Value, route: Value },
    /// Keeps some of the columns.
    Columns { x: Value, runs: Runs },
    /// Keeps the rows of the tokens whose logits are needed.
    SelectOutputs { x: Value },
    /// Another device computes it: see [`split`](crate::split).
    Elsewhere,
}

impl Op {
    /// The values that this op reads.
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Op::Embed { .. } | Op::Elsewhere => vec![],
            Op::RmsNorm { x, .. } | Op::GroupNorm { x, .. } | Op::Matmul { x, .. } => vec![x],
            Op::Bias { x, .. } | Op::Scale { x, .. } | Op::SoftCap { x, .. } => vec![x],
            Op::Rope { x, .. } | Op::Conv { x, .. } | Op::SelectOutputs { x } => vec![x],
            Op::Columns { x, .. } | Op::Route { logits: x, .. } | Op::SharedAttention { q: x, .. } => vec![x],
            Op::ExpertMatmul { x, route, .. }
            | Op::ExpertScale { x, route, .. }
            | Op::Combine { x, route } => vec![x, route],
            Op::Add { a, b } => vec![a, b],
            Op::Glu { gate, up, .. } => vec![gate, up],
            Op::Attention { q, k, v, .. } => vec![q, k, v],

            Op::Scan { inputs: ScanInputs { x, dt, b, c }, .. } => vec![x, dt, b, c],
            Op::Delta { inputs: DeltaInputs { q, k, v, dt, beta }, .. } => vec![q, k, v, dt, beta],
        }
    }

    /// The cache that it reads, and the state that it advances.
    pub(super) fn memories(&mut self) -> (Option<&mut CacheId>, Option<&mut StateId>) {
        match self {
            Op::Attention { cache, .. } | Op::SharedAttention { cache, .. } => (Some(cache), None),
            Op::Conv { state, .. } | Op::Scan { state, .. } | Op::Delta { state, .. } => (None, Some(state)),
            _ => (None, None),
        }
    }
}
