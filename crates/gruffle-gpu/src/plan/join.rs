//! Horizontal fusion. Matmuls of the same input are joined into one matrix, and other independent neighbours are
//! paired, so that their GEMVs can share a launch.

use gruffle_core::{Program, TensorType, Value};

use super::node::Node;
use super::operands::{Epilogue, Linear, Parts, Prologue};
use crate::target::constants::{MAX_FORMATS, MAX_PARTS};

/// Each matmul into rows joins the first before it that has its prologue and room for it. Failing that, it moves up
/// behind the last that reads the same rows, which it may then pair with.
pub fn join_matmuls(program: &Program, nodes: Vec<Node>) -> Vec<Node> {
    let mut joined: Vec<Node> = Vec::with_capacity(nodes.len());
    for node in nodes {
        let mut place = joined.len();
        if let Node::Matmul {
            prologue: prologue @ Prologue::Rows { .. },
            epilogue: Epilogue::Rows { linear, out },
        } = node
        {
            if joined.iter_mut().any(|earlier| join(earlier, prologue, (linear, out), program).is_some()) {
                continue;
            }
            let reads_same = |earlier: &Node| matches!(earlier, Node::Matmul { prologue: its, .. } if its.reads() == prologue.reads());
            place = joined.iter().rposition(reads_same).map_or(place, |index| index + 1);
        }
        joined.insert(place, node);
    }
    joined
}

fn join(earlier: &mut Node, wanted: Prologue, part: (Linear, Value), program: &Program) -> Option<()> {
    let Node::Matmul { prologue, epilogue } = earlier else { return None };
    let parts = match *epilogue {
        _ if *prologue != wanted => return None,
        Epilogue::Rows { linear, out } => with_part(Parts::default(), (linear, out), program)?,
        Epilogue::Parts(parts) => parts,
        _ => return None,
    };
    *epilogue = Epilogue::Parts(with_part(parts, part, program)?);
    Some(())
}

/// Adds a part, if it fits. Floats stay apart from quantized formats, whose kernels their large slabs would slow.
fn with_part(parts: Parts, part: (Linear, Value), program: &Program) -> Option<Parts> {
    let format = |(linear, _): &(Linear, Value)| program.weight(linear.weight).kind;
    let mut all = Vec::from_iter(parts.0.into_iter().flatten());
    let last_alike = all.iter().rposition(|known| format(known) == format(&part));
    all.insert(last_alike.map_or(all.len(), |index| index + 1), part);
    let mut formats: Vec<TensorType> = all.iter().map(format).collect();
    formats.dedup();
    let floats = formats.iter().filter(|format| format.block_weights() == 1).count();
    let fits = all.len() <= MAX_PARTS && formats.len() <= MAX_FORMATS && [0, formats.len()].contains(&floats);
    fits.then(|| Parts(std::array::from_fn(|index| all.get(index).copied())))
}

/// The index of each node that may run at the same time as the next. No node is in two pairs.
pub fn pairs(nodes: &[Node]) -> Vec<usize> {
    let mut firsts: Vec<usize> = Vec::new();
    for (index, pair) in nodes.windows(2).enumerate() {
        let is_taken = firsts.last().is_some_and(|last| last + 1 == index);
        if !is_taken && are_independent(&pair[0], &pair[1]) {
            firsts.push(index);
        }
    }
    firsts
}

fn are_independent(first: &Node, second: &Node) -> bool {
    let Node::Matmul { prologue, epilogue } = *first else { return false };
    let Some((second_prologue @ Prologue::Rows { .. }, second_epilogue)) = second.matmul() else {
        return false;
    };
    let is_dense = matches!(second, Node::Matmul { .. });
    // A dense GEMV can compute the first's residual update for itself.
    let shared = prologue.residual().filter(|&it| is_dense && second_prologue.absorbing(it).is_some());
    let is_needed =
        |value: &Value| second.reads().contains(value) && shared.is_none_or(|it| it.out != *value);
    let is_plain =
        |epilogue| matches!(epilogue, Epilogue::Rows { .. } | Epilogue::Parts(_) | Epilogue::Glu { .. });
    // All dense GLUs write to one buffer, which the first node may still be reading.
    let overwrites = is_dense && second.fused_result().is_some() && matches!(prologue, Prologue::Fused(_));
    is_plain(epilogue) && is_plain(second_epilogue) && !overwrites && !first.writes().iter().any(is_needed)
}
