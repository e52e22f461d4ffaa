//! The rules by which the norms after a block, its residual and a scale become one update, and the next matmul's
//! prologue.

use gruffle_core::{Op, Value};

use super::node::Node;
use super::operands::{Epilogue, Norm, Residual, Update};
use super::walk::Walk;

/// The residual update that ends in this op, if there is one.
pub fn fuse(walk: &Walk, out: Value, op: Op) -> Option<Node> {
    let (op, scale) = match op {
        Op::Scale { x, factor } => (walk.absorbable(x)?, factor),
        _ => (op, 1.0),
    };
    let Op::Add { a, b } = op else { return None };
    let with_update = |residual, normed| {
        let (x, norm) = norm_of(walk, normed)?;
        let update = branches(walk, x, norm.epsilon).unwrap_or(Update::Plain(x));
        Some(Node::Residual(Residual { residual, update, norm, scale, out }))
    };
    // The kernels read four columns at a time.
    with_update(a, b).or_else(|| with_update(b, a)).filter(|_| walk.program.width(out).is_multiple_of(4))
}

fn norm_of(walk: &Walk, value: Value) -> Option<(Value, Norm)> {
    let Op::RmsNorm { x, gain, epsilon } = walk.absorbable(value)? else { return None };
    Some((x, Norm { weight: gain, epsilon }))
}

fn branches(walk: &Walk, sum: Value, epsilon: f32) -> Option<Update> {
    let Op::Add { a, b } = walk.absorbable(sum)? else { return None };
    let branch = |value| {
        norm_of(walk, value).filter(|(_, norm)| norm.epsilon == epsilon).map(|(x, norm)| (x, norm.weight))
    };
    Some(Update::Branches([branch(a)?, branch(b)?]))
}

/// Moves each residual update into the matmul right after it, which then also stores the update's result.
pub fn absorb_into_matmuls(nodes: Vec<Node>) -> Vec<Node> {
    let mut absorbed = Vec::with_capacity(nodes.len());
    for mut node in nodes {
        // An epilogue that adds in place could overwrite what other blocks' prologues still read.
        if let (Some(&Node::Residual(residual)), Node::Matmul { prologue, epilogue }) =
            (absorbed.last(), &mut node)
            && !matches!(epilogue, Epilogue::Add { .. })
            && let Some(fused) = prologue.absorbing(residual)
        {
            *prologue = fused;
            absorbed.pop();
        }
        absorbed.push(node);
    }
    absorbed
}
