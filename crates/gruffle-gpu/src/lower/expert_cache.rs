//! Lowers the exchange with the CPU around a mixture whose experts are cached.

use super::context::{Lowering, Pause};
use super::matmul::row_input;
use super::moe::router;
use crate::launch::expert_cache::Posting;
use crate::launch::moe;
use crate::plan::Node;

/// Posts a mixture's misses, if it starts with this node or with the one that this is paired with.
pub fn before(lowering: &mut Lowering, index: usize) {
    let Lowering { plan, layout, shape, .. } = *lowering;
    let Some(cache) = &layout.expert_cache else { return };
    // A pair that turns out not to share a launch must not post twice.
    let first = index + usize::from(plan.pairs.contains(&index));
    let is_second = index.checked_sub(1).is_some_and(|before| plan.pairs.contains(&before));
    let starts = |&mixture: &usize| plan.cached[mixture].nodes[0] == first && !is_second;
    let (Some(mixture), Some(&Node::Moe(node))) =
        (plan.cached_mixture(first).filter(starts), plan.nodes.get(first))
    else {
        return;
    };
    let router = router(lowering, node);
    let tokens = lowering.rows(node.prologue.value());
    let is_long = shape.uploads_experts(tokens);
    if is_long {
        lowering.push(moe::route(router, cache.workspace.routes.address, tokens, &layout.target));
        lowering.pauses.push(Pause { launch: lowering.launches.len(), mixture, tokens });
    }
    lowering.push(cache.workspace.post_misses(Posting {
        mixture,
        router,
        input: row_input(lowering, node.prologue, &layout.glu_out),
        locations: lowering.in_step(shape.locations(0)),
        tokens,
        width: plan.program.width(node.prologue.value()),
        counts_uses: !is_long,
    }));
}

/// Adds the CPU's part to a mixture's sum, if it ends with this node.
pub fn after(lowering: &mut Lowering, index: usize) {
    let Lowering { plan, layout, .. } = *lowering;
    let ends = |&mixture: &usize| plan.cached[mixture].last_node() == index;
    if let (Some(cache), Some(_)) = (&layout.expert_cache, plan.cached_mixture(index).filter(ends)) {
        let sum = plan.nodes[index].writes().pop().expect("a mixture ends in its sum");
        lowering.push(cache.workspace.add_misses(lowering.output(sum)));
    }
}
