//! Finds the nodes of the mixtures whose experts are cached.

use gruffle_core::split::ExpertCache;
use gruffle_core::{Mixture, Program};

use super::node::Node;

pub struct CachedMixture {
    pub mixture: Mixture,
    /// The indices of its matmuls, and of its combination if that is a node of its own. The first reads the mixture's
    /// input, and the last writes its sum.
    pub nodes: Vec<usize>,
}

impl CachedMixture {
    pub fn last_node(&self) -> usize {
        self.nodes[self.nodes.len() - 1]
    }
}

pub fn cached_mixtures(program: &Program, cache: ExpertCache, nodes: &[Node]) -> Vec<CachedMixture> {
    let route_of = |node: &Node| match *node {
        Node::Moe(node) => node.routing.route(),
        Node::Combine { route, .. } => Some(route),
        _ => None,
    };
    let routes = Vec::from_iter(nodes.iter().map(route_of));
    let with_nodes = |mixture: Mixture| CachedMixture {
        nodes: (0..nodes.len()).filter(|&index| routes[index] == Some(mixture.route)).collect(),
        mixture,
    };
    cache.mixtures(program).into_iter().map(with_nodes).collect()
}
