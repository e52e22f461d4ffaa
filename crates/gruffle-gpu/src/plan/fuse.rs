//! Walks a program backwards, and offers each op that is left to the fusion rules of each family.

use gruffle_core::split::Partition;
use gruffle_core::{Op, Value};

use super::node::Node;
use super::walk::Walk;
use super::{attention, matmul, moe, recurrent, residual};

/// The nodes in the order in which they run, each with the last op that it covers.
pub fn nodes(partition: &Partition, fusion: bool) -> Vec<(Value, Node)> {
    let mut walk = Walk::new(partition, fusion);
    let mut nodes = Vec::new();
    for (value, op) in partition.program.ops().rev() {
        if walk.needs_node(value) {
            for node in ending_in(&walk, value, op).into_iter().rev() {
                walk.add(&node);
                nodes.push((value, node));
            }
        }
    }
    nodes.reverse();
    nodes
}

fn ending_in(walk: &Walk, out: Value, op: Op) -> Vec<Node> {
    if let Some(nodes) = attention::fuse(walk, out, op).or_else(|| moe::fuse(walk, out, op)) {
        return nodes;
    }
    let fused =
        [matmul::fuse, residual::fuse, recurrent::fuse].into_iter().find_map(|rule| rule(walk, out, op));
    vec![fused.unwrap_or(Node::Unfused { op, out })]
}
