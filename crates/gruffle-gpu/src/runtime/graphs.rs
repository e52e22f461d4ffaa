//! CUDA graphs for decode. Prefill needs none, since launching its kernels one by one takes the host less time than
//! they take the GPU.

use std::collections::HashMap;

use gruffle_core::split::OffloadMode;
use gruffle_core::{Batch, Limits, Pass, Result};

use crate::driver::{Address, Graph, Stream};
use crate::heuristics::matmul::BatchSizes;
use crate::kernel::Library;
use crate::lower::lower;
use crate::memory::Layout;
use crate::plan::{FusionPlan, Node};
use crate::step::{StepShape, graph_tokens};

/// The graphs of one shape of step.
pub struct StepGraphs {
    /// A graph for each segment. A model on one GPU has one segment.
    pub segments: Vec<Graph>,
    /// Where the graphs leave the logits.
    pub logits: Address,
}

/// The graphs of the shapes that steps have had. Each is captured when it is first needed.
#[derive(Default)]
pub struct Graphs(HashMap<StepShape, StepGraphs>);

impl Graphs {
    /// The graphs must be dropped before the layout, which they point into.
    pub fn capture(
        &mut self,
        shape: &StepShape,
        library: &Library,
        stream: &Stream,
        plan: &FusionPlan,
        layout: &Layout,
    ) -> Result<()> {
        if !self.0.contains_key(shape) {
            let step = lower(plan, layout, shape, OffloadMode::OnHost);
            // SAFETY: lowering points into the layout, which outlives the graphs.
            let capture = |launches| stream.capture(|| unsafe { library.run(stream, launches) });
            let segments = step.segments.iter().map(|it| capture(&it.launches)).collect::<Result<_>>()?;
            self.0.insert(shape.clone(), StepGraphs { segments, logits: step.logits });
        }
        Ok(())
    }

    /// The graphs of a shape that has been captured.
    pub fn of(&self, shape: &StepShape) -> &StepGraphs {
        &self.0[shape]
    }
}

/// The tokens that a batch is padded to, if it can run as a graph: one of decode spans that need all their logits.
pub fn graph_size(batch: &Batch, limits: &Limits) -> Option<usize> {
    let fits = batch.spans.iter().all(|span| span.is_decode() && span.outputs() == span.tokens.len());
    fits.then(|| graph_tokens(batch.tokens(), limits))
}

/// The sizes that pay for decode steps. With experts all do, since each token then reads weights of its own.
pub fn batch_sizes(plan: &FusionPlan, layout: &Layout, limits: &Limits) -> BatchSizes {
    if plan.nodes.iter().any(|node| matches!(node, Node::Moe(_))) {
        return BatchSizes::default();
    }
    let matrices = || layout.weights.matrices.range(..plan.end_of(Pass::Model)).map(|(_, matrix)| matrix);
    let gemms = |sequences| matrices().map(|it| it.gemm_shape(graph_tokens(sequences, limits))).collect();
    BatchSizes::new(limits.sequences.min(limits.outputs).min(limits.tokens), gemms, &layout.target)
}
