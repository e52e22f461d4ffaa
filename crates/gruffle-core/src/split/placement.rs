//! Which device has each op.

use super::{Course, Home};
use crate::{Op, Program, Rows, Value};

/// What stays in host memory. Each count is of the model's first layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spill {
    /// The embedding tables.
    pub embeddings: bool,
    /// The layers whose experts do.
    pub experts: usize,
    /// Those whose matrices all do. Their caches and states stay on the GPU, and so do attention and scans.
    pub matrices: usize,
    /// Those that run on the CPU altogether.
    pub layers: usize,
}

/// How a program is shared between GPUs and the host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// What stays in host memory.
    pub spill: Spill,
    /// How many of the layers after the CPU's own each GPU has, in turn.
    pub gpu_layers: Vec<usize>,
    /// The GPU that computes the logits if none has a layer. Otherwise the last that has one does.
    pub logits_gpu: usize,
    /// The first so many layers stream their spilled matrices through their GPU in long steps.
    pub streamed: usize,
    /// The fewest tokens of a long step.
    pub long_from: usize,
}

/// What a token costs in the ops that are streamed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Streamed {
    /// Of their matrices.
    pub bytes: usize,
    /// How many weights a token is multiplied by.
    pub products: usize,
}

impl Placement {
    /// The home of each op.
    pub(super) fn homes(&self, program: &Program, course: Course) -> Vec<Home> {
        let gpus = self.gpu_layers.iter().enumerate().flat_map(|(gpu, &count)| vec![Home::Gpu(gpu); count]);
        let of_layer: Vec<_> = vec![Home::Host; self.spill.layers].into_iter().chain(gpus).collect();
        assert_eq!(of_layer.len(), program.layers(), "{self:?}");
        let last = Home::Gpu(self.gpu_layers.iter().rposition(|&count| count > 0).unwrap_or(self.logits_gpu));

        let (mut homes, mut spilled, mut of_cache) = (Vec::new(), Vec::<bool>::new(), Vec::new());
        for (value, op) in program.ops() {
            let layer = program.layer_of(value);
            let is_spilled = layer.is_some_and(|layer| self.spills(op, layer, &spilled));
            // The few output rows never pay for streaming.
            let is_streamed = course == Course::Long
                && layer.is_some_and(|layer| layer < self.streamed)
                && program.rows(value) == Rows::Tokens;
            let home = match (op, layer) {
                (Op::Embed { .. }, _) if self.spill.embeddings => Home::Host,
                (Op::SharedAttention { cache, .. }, _) => of_cache[cache.0],
                _ if is_spilled && !is_streamed => Home::Host,
                (_, Some(layer)) => of_layer[layer],
                _ if program.precedes_layers(value) => of_layer[0],
                _ => last,
            };
            of_cache.extend(matches!(op, Op::Attention { .. }).then_some(home));
            spilled.push(is_spilled);
            homes.push(home);
        }
        homes
    }

    /// Cheap ops follow their inputs, so that a whole feed-forward block is one visit to the host.
    fn spills(&self, op: Op, layer: usize, spilled: &[bool]) -> bool {
        match op {
            Op::ExpertMatmul { .. } => layer < self.spill.experts.max(self.spill.matrices),
            Op::Matmul { .. } => layer < self.spill.matrices,
            Op::ExpertScale { x, .. } | Op::Combine { x, .. } => spilled[x.0],
            Op::Bias { .. } | Op::Scale { .. } | Op::Glu { .. } | Op::Columns { .. } | Op::Route { .. } => {
                op.inputs().iter().all(|input| spilled[input.0])
            }
            _ => false,
        }
    }

    /// The work that a long step takes from the host.
    pub fn streamed(&self, program: &Program) -> Streamed {
        let [short, long] = Course::ALL.map(|course| self.homes(program, course));
        let mut all = Streamed::default();
        for (_, op) in program.ops().filter(|(Value(index), _)| short[*index] != long[*index]) {
            let (tensor, chosen, count) = match op {
                Op::Matmul { weight, .. } => (program.weight(weight), 1, 1),
                Op::ExpertMatmul { weight, experts, .. } => {
                    (program.weight(weight), experts.chosen, experts.count)
                }
                _ => continue,
            };
            all.bytes += tensor.data.len();
            all.products += tensor.rows() / count * chosen * tensor.columns();
        }
        all
    }
}
