//! Horizontal fusion: joins matmuls of the same input, so that it is read once and one kernel has all their rows.

use gruffle_core::{Program, TensorType, Value, WeightId};

use super::node::{Epilogue, Node, Parts, Prologue};
use crate::target::constants::{MAX_FORMATS, MAX_PARTS};

/// Each matmul into rows joins the first before it that has its prologue and room for it.
pub fn join_matmuls(program: &Program, nodes: Vec<Node>) -> Vec<Node> {
    let mut joined: Vec<Node> = Vec::with_capacity(nodes.len());
    for node in nodes {
        if let Node::Matmul {
            prologue: prologue @ Prologue::Rows { .. },
            epilogue: Epilogue::Rows { weight, out },
        } = node
            && joined.iter_mut().any(|earlier| join(earlier, prologue, (weight, out), program).is_some())
        {
            continue;
        }
        joined.push(node);
    }
    joined
}

fn join(earlier: &mut Node, wanted: Prologue, part: (WeightId, Value), program: &Program) -> Option<()> {
    let Node::Matmul { prologue, epilogue } = earlier else { return None };
    let parts = match *epilogue {
        _ if *prologue != wanted => return None,
        Epilogue::Rows { weight, out } => with_part(Parts::default(), (weight, out), program)?,
        Epilogue::Parts(parts) => parts,
        _ => return None,
    };
    *epilogue = Epilogue::Parts(with_part(parts, part, program)?);
    Some(())
}

/// Adds a part, if it fits. Floats stay apart from quantized formats, whose kernels their large slabs would slow.
fn with_part(parts: Parts, part: (WeightId, Value), program: &Program) -> Option<Parts> {
    let format = |&(weight, _): &(WeightId, Value)| program.weight(weight).kind;
    let mut all = Vec::from_iter(parts.0.into_iter().flatten());
    let last_alike = all.iter().rposition(|known| format(known) == format(&part));
    all.insert(last_alike.map_or(all.len(), |index| index + 1), part);
    let mut formats: Vec<TensorType> = all.iter().map(format).collect();
    formats.dedup();
    let floats = formats.iter().filter(|format| format.block_weights() == 1).count();
    let fits = all.len() <= MAX_PARTS && formats.len() <= MAX_FORMATS && [0, formats.len()].contains(&floats);
    fits.then(|| Parts(std::array::from_fn(|index| all.get(index).copied())))
}
