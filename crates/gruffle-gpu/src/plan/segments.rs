//! Finds the nodes of each segment of a partition.

use std::collections::BTreeMap;
use std::ops::Range;

use gruffle_core::Value;
use gruffle_core::split::{OffloadMode, Partition, Segment};

use super::join::join_matmuls;
use super::node::Node;

/// A segment, with its nodes in place of its ops.
#[derive(Clone, Debug)]
pub struct PlannedSegment {
    pub nodes: Range<usize>,
    pub receives: Vec<Value>,
    pub sends: Vec<Value>,
}

/// The final nodes, and each offload mode's segments. Each node comes with the last op that it covers.
///
/// Matmuls are joined here, since they must not be joined across the edge of a segment.
pub fn arrange(
    partition: &Partition,
    fused: Vec<(Value, Node)>,
    fusion: bool,
) -> (Vec<Node>, [Vec<PlannedSegment>; 2]) {
    let edges = partition.all_segments().flat_map(|segment| [segment.ops.start, segment.ops.end]);
    let mut nodes_before: BTreeMap<usize, usize> = edges.map(|edge| (edge, 0)).collect();
    let mut fused = fused.into_iter().peekable();
    let mut nodes = Vec::new();
    for (&edge, count) in &mut nodes_before {
        let next = || fused.next_if(|(value, _)| value.0 < edge).map(|(_, node)| node);
        let between_edges = Vec::from_iter(std::iter::from_fn(next));
        nodes.extend(if fusion { join_matmuls(&partition.program, between_edges) } else { between_edges });
        *count = nodes.len();
    }
    let planned = |Segment { ops, receives, sends }: &Segment| PlannedSegment {
        nodes: nodes_before[&ops.start]..nodes_before[&ops.end],
        receives: receives.clone(),
        sends: sends.clone(),
    };
    (nodes, OffloadMode::ALL.map(|mode| partition.segments(mode).iter().map(planned).collect()))
}
