//! The nodes of a plan. Each is one op with the neighbours that were fused into it, and runs as a kernel or a few.

use gruffle_core::{Activation, CacheId, Experts, Op, Program, RopeId, StateId, Value, WeightId};

use crate::heuristics::recurrent::ScanShape;
use crate::target::constants::MAX_PARTS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Node {
    /// An op that nothing was fused with.
    Unfused {
        op: Op,
        out: Value,
    },
    Matmul {
        prologue: Prologue,
        epilogue: Epilogue,
    },
    Scan(FusedScan),
    /// An RMS norm of each group of columns, times the SiLU of the gate.
    GroupNorm {
        x: Value,
        norm: Norm,
        gate: Option<Value>,
        out: Value,
    },
    Moe(MoeNode),
    /// Stores attention's queries, and its keys and values unless an earlier layer has stored them.
    StoreHeads {
        queries: FusedHead,
        keys_and_values: Option<[FusedHead; 2]>,
        cache: CacheId,
    },
    /// Attention over stored heads. With `fused`, the result goes straight into the next matmul.
    Attention {
        cache: CacheId,
        out: Value,
        fused: bool,
    },
}

/// An RMS norm of each row, or of each group of its columns if the weight has several rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: WeightId,
    pub epsilon: f32,
}

/// What a matmul multiplies its weights by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prologue {
    /// Rows of f32, perhaps through a norm.
    Rows { x: Value, norm: Option<Norm> },
    /// The result of attention or of a GLU, which its node wrote for this matmul alone.
    Fused(Value),
}

/// A matmul's weights, and what becomes of its accumulators.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// Writes rows of f32.
    Rows { weight: WeightId, out: Value },
    /// Writes rows of f32 for each of several matmuls that share their input.
    Parts(Parts),
    /// Adds to `residual` in place, whose buffer then holds `out`.
    Add { weight: WeightId, residual: Value, out: Value },
    /// Applies a GLU, whose result goes straight into the next matmul.
    Glu { gate: WeightId, up: WeightId, activation: Activation, out: Value },
    /// Applies RoPE, and stores queries, keys and values.
    Attention { weights: [WeightId; 3], rope: RopeId, cache: CacheId },
}

/// The results of matmuls that were joined into one, with those of one format next to each other.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parts(pub(super) [Option<(WeightId, Value)>; MAX_PARTS]);

impl Parts {
    pub fn values(self) -> Vec<Value> {
        self.0.into_iter().flatten().map(|(_, value)| value).collect()
    }

    pub fn weights(self) -> Vec<WeightId> {
        self.0.into_iter().flatten().map(|(weight, _)| weight).collect()
    }
}

/// Queries, keys or values on their way to attention: x with its bias, then each head's norm, and then RoPE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedHead {
    pub x: Value,
    pub bias: Option<WeightId>,
    pub norm: Option<Norm>,
    pub rope: Option<RopeId>,
}

/// A selective scan or a gated delta rule, in the terms that the two share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScanOp {
    pub shape: ScanShape,
    /// The keys, the queries and x, which may come from convolutions.
    pub vectors: [Value; 3],
    pub dt: Value,
    pub beta: Option<Value>,
    pub rates: WeightId,
    pub dt_biases: WeightId,
    pub skips: Option<WeightId>,
    pub state: StateId,
}

impl ScanOp {
    pub fn of(program: &Program, op: Op) -> Option<Self> {
        match op {
            Op::Scan { inputs, weights, shape, state } => {
                let rates = program.weight(weights.a);
                Some(Self {
                    shape: ScanShape::of_scan(shape, rates.rows() * rates.columns()),
                    vectors: [inputs.b, inputs.c, inputs.x],
                    dt: inputs.dt,
                    beta: None,
                    rates: weights.a,
                    dt_biases: weights.dt_bias,
                    skips: Some(weights.d),
                    state,
                })
            }
            Op::Delta { inputs, weights, shape, state } => Some(Self {
                shape: ScanShape::of_delta(shape),
                vectors: [inputs.k, inputs.q, inputs.v],
                dt: inputs.dt,
                beta: Some(inputs.beta),
                rates: weights.a,
                dt_biases: weights.dt_bias,
                skips: None,
                state,
            }),
            _ => None,
        }
    }
}

/// A scan with the convolutions before it and the gate after it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedScan {
    pub scan: ScanOp,
    /// The inputs of the convolutions that make the scan's vectors, if those were fused in.
    pub unconvolved: Option<[Value; 3]>,
    /// The result is multiplied by the SiLU of this.
    pub gate: Option<Value>,
    pub out: Value,
}

/// One node of a mixture of experts.
///
/// From the sort to the combination, values have a row for each assignment, sorted by expert. They lie in a
/// workspace that all mixtures share, so no other mixture may come between these nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MoeNode {
    pub route: Value,
    pub experts: Experts,
    pub work: MoeWork,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MoeWork {
    Sort,
    /// The epilogue writes sorted rows, or applies a GLU.
    GroupedGemm {
        prologue: Prologue,
        epilogue: Epilogue,
    },
    /// Puts the last grouped GEMM's rows back in the order of their tokens.
    Unsort {
        bias: Option<WeightId>,
        out: Value,
    },
    /// Sums each token's experts by their weights. Without `unsorted`, it reads the last grouped GEMM's rows.
    Combine {
        unsorted: Option<Value>,
        bias: Option<WeightId>,
        residual: Option<Value>,
        out: Value,
    },
}

impl Prologue {
    fn rows(self) -> Option<Value> {
        if let Self::Rows { x, .. } = self { Some(x) } else { None }
    }
}

impl Node {
    /// The prologue and the epilogue, if the node multiplies by a matrix.
    pub fn matmul(&self) -> Option<(Prologue, Epilogue)> {
        match *self {
            Self::Matmul { prologue, epilogue }
            | Self::Moe(MoeNode { work: MoeWork::GroupedGemm { prologue, epilogue }, .. }) => {
                Some((prologue, epilogue))
            }
            _ => None,
        }
    }

    /// The values that the node reads as rows of f32.
    pub(super) fn reads(&self) -> Vec<Value> {
        let present = |values: &[Option<Value>]| values.iter().flatten().copied().collect();
        match *self {
            Self::Unfused { op, .. } => op.inputs(),
            Self::Matmul { prologue, epilogue: Epilogue::Add { residual, .. } } => {
                present(&[prologue.rows(), Some(residual)])
            }
            Self::Matmul { prologue, .. } => present(&[prologue.rows()]),
            Self::Scan(FusedScan { scan, unconvolved, gate, .. }) => {
                [unconvolved.unwrap_or(scan.vectors).to_vec(), present(&[Some(scan.dt), scan.beta, gate])]
                    .concat()
            }
            Self::GroupNorm { x, gate, .. } => present(&[Some(x), gate]),
            Self::Moe(MoeNode { route, work, .. }) => match work {
                MoeWork::Sort | MoeWork::Unsort { .. } => vec![route],
                MoeWork::GroupedGemm { prologue, .. } => present(&[prologue.rows(), Some(route)]),
                MoeWork::Combine { unsorted, residual, .. } => present(&[unsorted, residual, Some(route)]),
            },
            Self::StoreHeads { queries, keys_and_values, .. } => [queries]
                .into_iter()
                .chain(keys_and_values.into_iter().flatten())
                .map(|head| head.x)
                .collect(),
            Self::Attention { .. } => vec![],
        }
    }

    /// The values that the node writes as rows of f32.
    pub fn writes(&self) -> Vec<Value> {
        match *self {
            Self::Matmul { epilogue: Epilogue::Parts(parts), .. } => parts.values(),
            // In a prefill the convolutions are kernels of their own, so their results need buffers.
            Self::Scan(FusedScan { scan, unconvolved: Some(_), out, .. }) => {
                scan.vectors.into_iter().chain([out]).collect()
            }
            Self::Unfused { out, .. }
            | Self::Matmul { epilogue: Epilogue::Rows { out, .. } | Epilogue::Add { out, .. }, .. }
            | Self::Scan(FusedScan { out, .. })
            | Self::GroupNorm { out, .. }
            | Self::Moe(MoeNode {
                work: MoeWork::Unsort { out, .. } | MoeWork::Combine { out, .. }, ..
            })
            | Self::Attention { out, fused: false, .. } => vec![out],
            Self::Matmul { epilogue: Epilogue::Glu { .. } | Epilogue::Attention { .. }, .. }
            | Self::Moe(MoeNode { work: MoeWork::Sort | MoeWork::GroupedGemm { .. }, .. })
            | Self::StoreHeads { .. }
            | Self::Attention { fused: true, .. } => vec![],
        }
    }
}
