//! The rules by which norms, scales, biases, soft caps, residuals and GLUs become a matmul's prologue and epilogue.

use gruffle_core::{Activation, Op, Value};

use super::node::Node;
use super::operands::{Epilogue, GluWeights, Linear, Norm, Prologue, Scale, Source};
use super::walk::Walk;
use crate::target::constants::BLOCK_K;

/// The matmul that ends in this op, if there is one.
pub fn fuse(walk: &Walk, out: Value, op: Op) -> Option<Node> {
    match op {
        Op::Add { a, b } => with_residual(walk, a, b, out).or_else(|| with_residual(walk, b, a, out)),
        Op::Glu { activation, .. } if walk.is_fused(out) => {
            let (x, weights) = glu_matmuls(walk, out)?;
            Some(Node::Matmul {
                prologue: normed_rows(walk, x),
                epilogue: Epilogue::Glu { weights, activation, out },
            })
        }
        Op::SoftCap { x: product, cap } => {
            let (x, [linear]) = siblings(walk, [product])?;
            Some(Node::Matmul {
                prologue: prologue(walk, x, out),
                epilogue: Epilogue::Capped { linear, cap, out },
            })
        }
        _ => {
            let (x, linear) = linear(walk, op)?;
            Some(Node::Matmul { prologue: prologue(walk, x, out), epilogue: Epilogue::Rows { linear, out } })
        }
    }
}

/// The input and the weights of an op that is a matmul, or the scale or the bias after one.
fn linear(walk: &Walk, op: Op) -> Option<(Value, Linear)> {
    let (op, bias) = match op {
        Op::Bias { x, bias } => (walk.absorbable(x)?, Some(bias)),
        _ => (op, None),
    };
    let (op, scale) = match op {
        Op::Scale { x, factor } => (walk.absorbable(x)?, Some(Scale::All(factor))),
        _ => (op, None),
    };
    let Op::Matmul { x, weight } = op else { return None };
    Some((x, Linear { weight, scale, bias }))
}

/// The residual is changed in place, so neither this matmul nor a later node may read it.
fn with_residual(walk: &Walk, residual: Value, product: Value, out: Value) -> Option<Node> {
    let (x, [linear]) = siblings(walk, [product])?;
    let prologue = prologue(walk, x, out);
    let is_read = walk.is_read_later(residual) || prologue.reads().contains(&residual);
    (!is_read).then_some(Node::Matmul { prologue, epilogue: Epilogue::Add { linear, residual, out } })
}

/// The input and the weights of a GLU that can be an epilogue.
fn glu_matmuls(walk: &Walk, value: Value) -> Option<(Value, GluWeights)> {
    let Op::Glu { gate, up, activation } = walk.program.op(value) else { return None };
    let (x, [gate, up]) = siblings(walk, [gate, up])?;
    can_fuse_glu(walk, [gate, up], activation).then_some((x, GluWeights::Apart { gate, up }))
}

/// Gate and up share their slabs, and so their format. The result must have a bound, so that it fits f16. That holds
/// for a clamped unit, and without biases for an activation that never enlarges the product of gate and up.
pub fn can_fuse_glu(walk: &Walk, linears: [Linear; 2], activation: Activation) -> bool {
    let [gate, up] = linears.map(|linear| walk.program.weight(linear.weight));
    let is_bounded = match activation {
        Activation::ClampedSilu => true,
        Activation::Sigmoid => false,
        _ => linears.iter().all(|linear| linear.bias.is_none()),
    };
    gate.kind == up.kind && gate.columns() == up.columns() && is_bounded
}

/// The input and the weights of absorbable matmuls that all have the same input.
pub fn siblings<const N: usize>(walk: &Walk, products: [Value; N]) -> Option<(Value, [Linear; N])> {
    let found = products.map(|product| linear(walk, walk.absorbable(product)?));
    let (x, _) = found[0]?;
    let linears = found.into_iter().map(|it| it.filter(|&(input, _)| input == x).map(|(_, linear)| linear));
    Some((x, linears.collect::<Option<Vec<_>>>()?.try_into().ok()?))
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
        gated_rows(walk, x).unwrap_or_else(|| normed_rows(walk, x))
    }
}

/// A GLU as a prologue, with a norm before it if that norm's groups are K blocks.
fn gated_rows(walk: &Walk, x: Value) -> Option<Prologue> {
    let Op::Glu { gate, up, activation } = walk.absorbable(x)? else { return None };
    let rows =
        |up, norm| Some(Prologue::Rows { source: Source::Gated { gate, up, activation }, norm, scale: 1.0 });
    match (walk.absorbable(up), activation) {
        (Some(Op::GroupNorm { x, gain, epsilon }), Activation::Silu)
            if walk.program.weight(gain).columns() == BLOCK_K =>
        {
            rows(x, Some(Norm { weight: gain, epsilon }))
        }
        // These have kernels that apply the gate themselves.
        (Some(Op::GroupNorm { .. } | Op::Scan { .. } | Op::Delta { .. }), Activation::Silu) => None,
        _ => rows(up, None),
    }
}

/// Reads x as rows of f32. A norm of whole rows costs a prologue almost nothing, so every reader applies it anew.
pub fn normed_rows(walk: &Walk, x: Value) -> Prologue {
    let (normed, scale) = match walk.program.op(x) {
        Op::Scale { x, factor } => (x, factor),
        _ => (x, 1.0),
    };
    match walk.program.op(normed) {
        Op::RmsNorm { x, gain, epsilon } | Op::GroupNorm { x, gain, epsilon }
            if walk.fusion && walk.program.weight(gain).rows() == 1 =>
        {
            Prologue::Rows { source: Source::Plain(x), norm: Some(Norm { weight: gain, epsilon }), scale }
        }
        _ => Prologue::plain(x),
    }
}
