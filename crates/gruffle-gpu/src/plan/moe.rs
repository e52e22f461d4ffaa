//! The rules by which a mixture of experts becomes a sort, one or two grouped GEMMs and a combination.

use gruffle_core::{Op, Value, WeightId};

use super::matmul::{can_fuse_glu, normed_rows};
use super::node::{Epilogue, MoeNode, MoeWork, Node, Prologue};
use super::walk::Walk;

/// The nodes of the mixture that ends in this op, in the order in which they run.
pub fn fuse(walk: &Walk, out: Value, op: Op) -> Option<Vec<Node>> {
    let (route, works) = match op {
        Op::ExpertMatmul { route, bias, .. } => {
            (route, [grouped_gemms(walk, out), vec![MoeWork::Unsort { bias, out }]].concat())
        }
        Op::Add { a, b } => [(a, b), (b, a)]
            .into_iter()
            .find_map(|(residual, sum)| combination(walk, walk.absorbable(sum)?, Some(residual), out))?,
        _ => combination(walk, op, None, out)?,
    };
    let Op::Route { experts, .. } = walk.program.op(route) else { unreachable!("the builder checks routes") };
    Some(works.into_iter().map(|work| Node::Moe(MoeNode { route, experts, work })).collect())
}

/// The route and the work of a combination, which reads the sorted rows if it can absorb the last matmul.
fn combination(walk: &Walk, op: Op, residual: Option<Value>, out: Value) -> Option<(Value, Vec<MoeWork>)> {
    let Op::Combine { x, route } = op else { return None };
    let works = match walk.absorbable(x) {
        Some(Op::ExpertMatmul { route: its, bias, .. }) if its == route => {
            [grouped_gemms(walk, x), vec![MoeWork::Combine { unsorted: None, bias, residual, out }]].concat()
        }
        _ => vec![MoeWork::Combine { unsorted: Some(x), bias: None, residual, out }],
    };
    Some((route, works))
}

/// The sort, the GLU before an experts' matmul if that can be fused, and the matmul itself.
fn grouped_gemms(walk: &Walk, out: Value) -> Vec<MoeWork> {
    let Op::ExpertMatmul { x, route, weight, experts, .. } = walk.program.op(out) else {
        unreachable!("the callers have matched the op")
    };
    let is_per_assignment = walk.program.width(x) == experts.chosen * walk.program.weight(weight).columns();
    let glu = gate_and_up(walk, x, route).filter(|_| is_per_assignment);
    let prologue = if glu.is_some() { Prologue::Fused(x) } else { expert_input(walk, x, weight) };
    let last = MoeWork::GroupedGemm { prologue, epilogue: Epilogue::Rows { weight, out } };
    [MoeWork::Sort].into_iter().chain(glu).chain([last]).collect()
}

/// One grouped GEMM for gate and up, with the GLU as its epilogue.
fn gate_and_up(walk: &Walk, out: Value, route: Value) -> Option<MoeWork> {
    let Op::Glu { gate, up, activation } = walk.absorbable(out)? else { return None };
    let input_and_weight = |value| match walk.absorbable(value) {
        Some(Op::ExpertMatmul { x, route: its, weight, bias: None, .. }) if its == route => Some((x, weight)),
        _ => None,
    };
    let (x, gate) = input_and_weight(gate)?;
    let (x_of_up, up) = input_and_weight(up)?;
    let are_alike = x == x_of_up && walk.program.weight(gate).columns() == walk.program.weight(up).columns();
    (are_alike && can_fuse_glu(walk, [gate, up], activation)).then(|| MoeWork::GroupedGemm {
        prologue: expert_input(walk, x, gate),
        epilogue: Epilogue::Glu { gate, up, activation, out },
    })
}

/// A norm is of the whole row, so it is fused only where all of a token's experts read that whole row.
fn expert_input(walk: &Walk, x: Value, weight: WeightId) -> Prologue {
    let is_per_token = walk.program.width(x) == walk.program.weight(weight).columns();
    if is_per_token { normed_rows(walk, x) } else { Prologue::Rows { x, norm: None } }
}
