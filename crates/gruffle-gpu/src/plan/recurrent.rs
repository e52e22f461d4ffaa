//! The rules by which convolutions and a gate join a scan, and a gate joins a group norm.

use gruffle_core::{Activation, Op, Value};

use super::node::{FusedScan, Node, ScanOp};
use super::operands::Norm;
use super::walk::Walk;

/// The scan or the group norm that ends in this op, if there is one.
pub fn fuse(walk: &Walk, out: Value, op: Op) -> Option<Node> {
    let (op, gate) = match op {
        Op::Glu { gate, up, activation: Activation::Silu } => (walk.absorbable(up)?, Some(gate)),
        _ => (op, None),
    };
    if let Op::GroupNorm { x, gain, epsilon } = op {
        return Some(Node::GroupNorm { x, norm: Norm { weight: gain, epsilon }, gate, out });
    }
    let scan = ScanOp::of(walk.program, op)?;
    Some(Node::Scan(FusedScan { scan, unconvolved: unconvolved(walk, scan.vectors), gate, out }))
}

/// The inputs of the convolutions that make a scan's vectors, if all three are absorbable and have the same taps.
fn unconvolved(walk: &Walk, mut values: [Value; 3]) -> Option<[Value; 3]> {
    let mut all_taps = None;
    for value in &mut values {
        let Op::Conv { x, weight, silu: true, .. } = walk.absorbable(*value)? else { return None };
        let taps = walk.program.weight(weight).columns();
        if *all_taps.get_or_insert(taps) != taps {
            return None;
        }
        *value = x;
    }
    Some(values)
}
