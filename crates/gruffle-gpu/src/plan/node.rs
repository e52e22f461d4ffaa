//! The nodes of a plan. Each is one op with the neighbours that were fused into it, and runs as a kernel or a few.

use gruffle_core::{
    CacheId, ExpertGroups, Experts, LatentHeads, Op, Program, RopeId, RouteWeights, Scoring, StateId, Value,
    WeightId,
};

use super::operands::{Addends, Epilogue, Norm, Prologue, Residual};
use crate::heuristics::recurrent::ScanShape;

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
    /// A post-norm residual update that no matmul's prologue has absorbed.
    Residual(Residual),
    Scan(FusedScan),
    /// An RMS norm of each group of columns, times the SiLU of the gate.
    GroupNorm {
        x: Value,
        norm: Norm,
        gate: Option<Value>,
        out: Value,
    },
    Moe(MoeNode),
    /// Sums each token's parts of x by their routing weights, where no matmul's epilogue does.
    Combine {
        x: Value,
        route: Value,
        addends: Addends,
        out: Value,
    },
    /// Stores attention's queries, its keys and values, or both.
    StoreHeads {
        queries: Option<FusedHead>,
        keys_and_values: Option<[FusedHead; 2]>,
        cache: CacheId,
    },
    /// Stores the keys of latent attention, and any queries.
    StoreLatents {
        queries: Option<LatentHeads<FusedHead>>,
        keys: LatentHeads<FusedHead>,
        cache: CacheId,
    },
    /// Attention over stored heads. With `fused`, the result goes straight into the next matmul.
    Attention {
        cache: CacheId,
        out: Value,
        fused: bool,
    },
}

/// Queries, keys or values on their way to attention: x through each head's norm, and then RoPE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedHead {
    pub x: Value,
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

/// A matmul of the chosen experts.
///
/// A GLU and the matmul after it share a workspace with all other mixtures, so no other may come between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MoeNode {
    pub routing: Routing,
    pub experts: Experts,
    pub prologue: Prologue,
    pub epilogue: Epilogue,
}

/// How a node learns each token's experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    /// It reads a route that another node has made.
    Stored(Value),
    /// No other mixture needs the route, so a GEMV routes for itself.
    Own(Value, Router),
    /// The experts are the matrices of the token's heads, all in order.
    ByHead,
}

impl Routing {
    pub fn route(self) -> Option<Value> {
        match self {
            Self::Stored(route) | Self::Own(route, _) => Some(route),
            Self::ByHead => None,
        }
    }
}

/// The top-k choice of experts from their logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    pub logits: Value,
    pub weights: RouteWeights,
    pub scoring: Scoring,
    pub groups: ExpertGroups,
}

impl MoeNode {
    /// Whether this is the first node of its mixture, which routes and sorts for the grouped GEMMs.
    pub fn is_first(&self) -> bool {
        !matches!(self.prologue, Prologue::Fused(_))
    }

    /// The route, if this node makes it.
    pub(super) fn made_route(&self) -> Option<Value> {
        self.routing.route().filter(|_| matches!(self.routing, Routing::Own(..)) && self.is_first())
    }
}

impl Node {
    /// The prologue and the epilogue, if the node multiplies by a matrix.
    pub fn matmul(&self) -> Option<(Prologue, Epilogue)> {
        match *self {
            Self::Matmul { prologue, epilogue } | Self::Moe(MoeNode { prologue, epilogue, .. }) => {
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
            Self::Matmul { prologue, epilogue } => [prologue.reads(), epilogue.reads()].concat(),
            Self::Residual(residual) => residual.reads(),
            Self::Scan(FusedScan { scan, unconvolved, gate, .. }) => {
                [unconvolved.unwrap_or(scan.vectors).to_vec(), present(&[Some(scan.dt), scan.beta, gate])]
                    .concat()
            }
            Self::GroupNorm { x, gate, .. } => present(&[Some(x), gate]),
            Self::Moe(node @ MoeNode { routing, prologue, epilogue, .. }) => {
                let route = routing.route().filter(|_| node.made_route().is_none());
                let logits = if let Routing::Own(_, router) = routing { Some(router.logits) } else { None };
                [prologue.reads(), epilogue.reads(), present(&[route, logits])].concat()
            }
            Self::Combine { x, route, addends, .. } => [vec![x, route], addends.reads()].concat(),
            Self::StoreHeads { queries, keys_and_values, .. } => {
                queries.into_iter().chain(keys_and_values.into_iter().flatten()).map(|head| head.x).collect()
            }
            Self::StoreLatents { queries, keys, .. } => {
                queries.iter().chain([&keys]).flat_map(|it| [it.latent.x, it.rope.x]).collect()
            }
            Self::Attention { .. } => vec![],
        }
    }

    /// The values that the node writes as rows of f32.
    pub fn writes(&self) -> Vec<Value> {
        match *self {
            Self::Matmul { prologue, epilogue } => prologue
                .residual()
                .map(|residual| residual.out)
                .into_iter()
                .chain(epilogue.writes())
                .collect(),
            Self::Moe(node) => node.made_route().into_iter().chain(node.epilogue.writes()).collect(),
            // In a prefill the convolutions are kernels of their own, so their results need buffers.
            Self::Scan(FusedScan { scan, unconvolved: Some(_), out, .. }) => {
                scan.vectors.into_iter().chain([out]).collect()
            }
            Self::Unfused { out, .. }
            | Self::Residual(Residual { out, .. })
            | Self::Scan(FusedScan { out, .. })
            | Self::GroupNorm { out, .. }
            | Self::Combine { out, .. }
            | Self::Attention { out, fused: false, .. } => vec![out],
            Self::StoreHeads { .. } | Self::StoreLatents { .. } | Self::Attention { fused: true, .. } => {
                vec![]
            }
        }
    }

    /// The value that the node leaves for a [`Prologue::Fused`].
    pub fn fused_result(&self) -> Option<Value> {
        match (*self, self.matmul()) {
            (Self::Attention { out, fused: true, .. }, _) | (_, Some((_, Epilogue::Glu { out, .. }))) => {
                Some(out)
            }
            _ => None,
        }
    }
}
