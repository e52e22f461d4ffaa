//! All that the back end decides from a program alone.

use std::collections::BTreeSet;

use gruffle_core::split::{ExpertCache, OffloadMode, Partition};
use gruffle_core::{Op, Pass, Program};

use super::buffers::Buffers;
use super::expert_cache::{CachedMixture, cached_mixtures};
use super::node::Node;
use super::segments::{Arrangement, PlannedSegment};
use super::{fuse, segments};

/// A partition's nodes in the order in which they run, with their buffers.
pub struct FusionPlan {
    pub program: Program,
    pub nodes: Vec<Node>,
    /// The nodes that may run at the same time as the next.
    pub pairs: BTreeSet<usize>,
    pub buffers: Buffers,
    /// The segments of each offload mode.
    segments: [Vec<PlannedSegment>; 2],
    /// The pass of the program's drafting head, whose nodes come last.
    pub head: Option<PlannedSegment>,
    pub expert_cache: Option<ExpertCache>,
    /// The mixtures whose experts are cached, in order.
    pub cached: Vec<CachedMixture>,
}

impl FusionPlan {
    /// Without `fusion`, each op is a node of its own.
    pub fn new(partition: &Partition, fusion: bool) -> Self {
        let Arrangement { nodes, pairs, segments, head } =
            segments::arrange(partition, fuse::nodes(partition, fusion), fusion);
        let model_end = head.as_ref().map_or(nodes.len(), |head| head.nodes.start);
        let buffers = Buffers::assign(&partition.program, &nodes, &pairs, model_end);
        let Partition { program, expert_cache, .. } = partition.clone();
        let cached = expert_cache.map_or(Vec::new(), |cache| cached_mixtures(&program, cache, &nodes));
        Self { program, nodes, pairs, buffers, segments, head, expert_cache, cached }
    }

    /// The index of the cached mixture that a node is part of.
    pub fn cached_mixture(&self, node: usize) -> Option<usize> {
        let index = self.cached.partition_point(|mixture| mixture.last_node() < node);
        self.cached.get(index)?.nodes.contains(&node).then_some(index)
    }

    pub fn segments(&self, mode: OffloadMode) -> &[PlannedSegment] {
        &self.segments[mode as usize]
    }

    /// The segments that a step of a pass runs.
    pub fn segments_of(&self, pass: Pass, mode: OffloadMode) -> &[PlannedSegment] {
        if pass == Pass::Head { self.head.as_slice() } else { self.segments(mode) }
    }

    /// The index after a pass's last node.
    pub fn end_of(&self, pass: Pass) -> usize {
        self.head.as_ref().filter(|_| pass == Pass::Model).map_or(self.nodes.len(), |head| head.nodes.start)
    }

    pub fn all_segments(&self) -> impl Iterator<Item = &PlannedSegment> {
        self.segments.iter().flatten()
    }

    /// Whether a node runs here only in steps that stream weights, so that its matrix lives in host memory.
    pub fn is_streamed(&self, node: usize) -> bool {
        !self
            .segments(OffloadMode::OnHost)
            .iter()
            .chain(&self.head)
            .any(|segment| segment.nodes.contains(&node))
    }

    /// Whether this partition computes the logits, and so samples.
    pub fn has_logits(&self) -> bool {
        self.program.op(self.program.result()) != Op::Elsewhere
    }
}
