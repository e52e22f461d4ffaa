//! The rules by which norms, residuals and GLUs become a matmul's prologue and epilogue.

use gruffle_core::{Activation, Op, Value, WeightId};

use super::node::{Epilogue, Node, Norm, Prologue};
use super::walk::Walk;

/// The matmul that ends in this op, if there is one.
pub fn fuse(walk: &Walk, out: Value, op: Op) -> Option<Node> {
    match op {
        Op::Matmul { x, weight } => {
            Some(Node::Matmul { prologue: prologue(walk, x, out), epilogue: Epilogue::Rows { weight, out } })
        }
        Op::Add { a, b } => with_residual(walk, a, b, out).or_else(|| with_residual(walk, b, a, out)),
        Op::Glu { activation, .. } if walk.is_fused(out) => {
            let (x, [gate, up]) = glu_matmuls(walk, out)?;
            Some(Node::Matmul {
                prologue: normed_rows(walk, x),
                epilogue: Epilogue::Glu { gate, up, activation, out },
            })
        }
        _ => None,
    }
}

/// The residual is changed in place, so neither this matmul nor a later node may read it.
fn with_residual(walk: &Walk, residual: Value, product: Value, out: Value) -> Option<Node> {
    let (x, [weight]) = siblings(walk, [product])?;
    let prologue = prologue(walk, x, out);
    let is_read =
        walk.is_read_later(residual) || matches!(prologue, Prologue::Rows { x, .. } if x == residual);
    (!is_read).then_some(Node::Matmul { prologue, epilogue: Epilogue::Add { weight, residual, out } })
}

/// The input and the gate and up weights of a GLU that can be an epilogue.
fn glu_matmuls(walk: &Walk, value: Value) -> Option<(Value, [WeightId; 2])> {
    let Op::Glu { gate, up, activation } = walk.program.op(value) else { return None };
    siblings(walk, [gate, up]).filter(|&(_, weights)| can_fuse_glu(walk, weights, activation))
}

/// Gate and up share their slabs, and so their format. The bound on the f16 result holds only for an activation that
/// never enlarges the product of gate and up.
pub fn can_fuse_glu(walk: &Walk, weights: [WeightId; 2], activation: Activation) -> bool {
    let [gate, up] = weights.map(|weight| walk.program.weight(weight).kind);
    gate == up && !matches!(activation, Activation::Sigmoid | Activation::ClampedSilu)
}

/// The input and the weights of absorbable matmuls that all have the same input.
pub fn siblings<const N: usize>(walk: &Walk, products: [Value; N]) -> Option<(Value, [WeightId; N])> {
    let mut input = None;
    let mut weights = [WeightId(0); N];
    for (product, found) in products.into_iter().zip(&mut weights) {
        let Op::Matmul { x, weight } = walk.absorbable(product)? else { return None };
        if *input.get_or_insert(x) != x {
            return None;
        }
        *found = weight;
    }
    Some((input?, weights))
}

/// Fused activations share their buffers, so no others may be written between `x` and its `reader`.
fn prologue(walk: &Walk, x: Value, reader: Value) -> Prologue {
    let could_be_fused = |value| {
        matches!(walk.program.op(value), Op::Attention { .. } | Op::SharedAttention { .. })
            || glu_matmuls(walk, value).is_some()
    };
    let is_undisturbed = || !(x.0 + 1..reader.0).map(Value).any(could_be_fused);
    if walk.absorbable(x).is_some() && could_be_fused(x) && is_undisturbed() {
        Prologue::Fused(x)
    } else {
        normed_rows(walk, x)
    }
}

/// Reads x as rows of f32. A norm of whole rows costs a prologue almost nothing, so every reader applies it anew.
pub fn normed_rows(walk: &Walk, x: Value) -> Prologue {
    match walk.program.op(x) {
        Op::RmsNorm { x, gain, epsilon } | Op::GroupNorm { x, gain, epsilon }
            if walk.fusion && walk.program.weight(gain).rows() == 1 =>
        {
            Prologue::Rows { x, norm: Some(Norm { weight: gain, epsilon }) }
        }
        _ => Prologue::Rows { x, norm: None },
    }
}
