//! Cases for a whole block of experts, with all that back ends fuse into it. The routers read tables, so that no
//! rounding can change a choice.

use gruffle_core::TensorType::{F16, F32, IQ4_XS, MXFP4, NVFP4, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};
use gruffle_core::{
    Activation, Experts, ProgramBuilder, RouteWeights, Runs, Scoring, Tensor, TensorType, Value,
};

use super::experts::route_logits;
use crate::case::{Cases, Expect, Tolerance};
use crate::data::{INPUTS, Random, poison};
use crate::script::{Scenario, program, steps};

/// These reach the GEMVs alone and in batches, and the grouped GEMM's tiles.
const TOKENS: &[usize] = &[1, 1, 2, 3, 4, 8, 9, 40, 150];

/// What a block has besides its routed experts.
#[derive(Clone, Copy, Debug)]
enum Extra {
    Nothing,
    /// Biases on every matrix, and a clamped GLU.
    Biases,
    /// Biases as well as a scale for each expert of each matrix.
    Scales,
    SharedExpert,
    GatedSharedExpert,
    /// Gate and up in one tensor, a dense branch beside the experts, and norms after both.
    DenseBranch,
}

#[derive(Clone, Copy)]
struct Block {
    experts: Experts,
    width: usize,
    hidden: usize,
    /// The formats of gate and up, and of down.
    kinds: [TensorType; 2],
    extra: Extra,
}

pub fn cases(cases: &mut Cases) {
    let block = |(chosen, count), [width, hidden]: [usize; 2], kinds, extra| Block {
        experts: Experts { count, chosen },
        width,
        hidden,
        kinds,
        extra,
    };
    let small = block((2, 6), [256, 160], [Q4_K, Q8_0], Extra::Nothing);
    for block in [
        block((8, 40), [256, 256], [Q4_K, Q6_K], Extra::GatedSharedExpert),
        block((4, 32), [320, 320], [MXFP4, MXFP4], Extra::Biases),
        block((8, 16), [256, 192], [Q4_K, Q5_0], Extra::DenseBranch),
        block((10, 512), [64, 32], [Q4_0, Q8_0], Extra::GatedSharedExpert),
        block((6, 7), [256, 768], [IQ4_XS, Q4_K], Extra::SharedExpert),
        block((3, 5), [100, 68], [F16, F16], Extra::DenseBranch),
        block((4, 4), [2304, 96], [Q8_0, Q4_0], Extra::DenseBranch),
        block((4, 5), [64, 2880], [Q8_0, MXFP4], Extra::Biases),
        block((1, 3), [96, 96], [Q8_0, Q8_0], Extra::SharedExpert),
        block((2, 9), [128, 192], [NVFP4, NVFP4], Extra::Scales),
        block((22, 24), [64, 64], [Q8_0, Q8_0], Extra::Nothing),
    ] {
        let Block { experts: Experts { count, chosen }, width, hidden, kinds: [first, down], extra } = block;
        let description =
            format!("{chosen} of {count} experts, {first} {down}, {width} x {hidden}, {extra:?}");
        cases.add("layer", description, Tolerance::matmuls(5), move |random| {
            let logits = random.inputs(count, 1.0);
            block.scenario(random, &logits, TOKENS)
        });
    }
    cases.add("layer", "2 of 2 experts, in tiles of each width", Tolerance::matmuls(4), move |random| {
        let logits = random.inputs(2, 1.0);
        let both = Block { experts: Experts { count: 2, chosen: 2 }, ..small };
        both.scenario(random, &logits, &[60, 90, 128, 150, 180, 210, 256, 600])
    });
    cases.add("layer", "ties among the logits", Tolerance::matmuls(4), move |random| {
        let logits = Vec::from_iter((0..6 * INPUTS).map(|_| random.below(2) as f32));
        let logits = random.tensor(F32, 6, &logits);
        small.scenario(random, &logits, &[1, 1, 1, 8, 9])
    });
    for tokens in [1, 9] {
        cases.add(
            "layer",
            format!("NaN among the logits of {tokens} tokens"),
            Expect::Refusal,
            move |random| {
                let logits = (0..INPUTS).fold(random.inputs(6, 1.0), |logits, row| poison(&logits, row));
                small.scenario(random, &logits, &[tokens])
            },
        );
    }
}

impl Block {
    fn scenario(self, random: &mut Random, logits: &Tensor, tokens: &[usize]) -> Scenario {
        let mut net = Net { b: ProgramBuilder::default(), random, block: self };
        // The residual is small, so that it cannot hide the block's error.
        let x = net.b.embed(&net.random.inputs(self.width, 0.1));
        let logits = net.b.embed(logits);
        let route = route_logits(net.random, &mut net.b, logits, self.experts.chosen);
        let normed = net.norm(x);
        let routed = net.experts(normed, route);
        let update = match self.extra {
            Extra::Nothing | Extra::Biases | Extra::Scales => routed,
            Extra::SharedExpert | Extra::GatedSharedExpert => {
                let shared = net.shared_expert(normed);
                net.b.add(routed, shared)
            }
            Extra::DenseBranch => {
                let input = net.norm(x);
                let dense = net.shared_expert(input);
                let [dense, routed] = [dense, routed].map(|branch| net.norm(branch));
                let sum = net.b.add(dense, routed);
                net.norm(sum)
            }
        };
        let result = net.b.add(x, update);
        steps(net.random, program(net.b, result), tokens)
    }
}

struct Net<'a> {
    b: ProgramBuilder,
    random: &'a mut Random,
    block: Block,
}

impl Net<'_> {
    fn norm(&mut self, x: Value) -> Value {
        self.b.rms_norm(x, &self.random.gain(F32, self.block.width), 1e-5)
    }

    fn expert_matmul(
        &mut self,
        [x, route]: [Value; 2],
        kind: TensorType,
        [columns, rows]: [usize; 2],
    ) -> Value {
        let count = self.block.experts.count;
        // Biases this large take some of the gates and ups beyond their clamps.
        let bias = matches!(self.block.extra, Extra::Biases | Extra::Scales)
            .then(|| self.random.blocks(F32, count, rows, 3.0));
        let parts =
            self.b.expert_matmul(x, route, &self.random.weight(kind, count * rows, columns), bias.as_ref());
        match self.block.extra {
            Extra::Scales => self.b.expert_scale(parts, route, &self.random.gain(F32, count)),
            _ => parts,
        }
    }

    fn experts(&mut self, x: Value, route: Value) -> Value {
        let Block { width, hidden, kinds: [first, down], extra, .. } = self.block;
        let [gate, up] = if let Extra::DenseBranch = extra {
            let both = self.expert_matmul([x, route], first, [width, 2 * hidden]);
            [0, hidden].map(|start| self.b.columns(both, Runs { start, length: hidden, period: 2 * hidden }))
        } else {
            [(); 2].map(|()| self.expert_matmul([x, route], first, [width, hidden]))
        };
        let activation = if let Extra::Biases | Extra::Scales = extra {
            Activation::ClampedSilu
        } else {
            Activation::Silu
        };
        let gated = self.b.glu(gate, up, activation);
        let parts = self.expert_matmul([gated, route], down, [hidden, width]);
        self.b.combine(parts, route)
    }

    fn shared_expert(&mut self, x: Value) -> Value {
        let Block { width, hidden, kinds: [first, down], extra, .. } = self.block;
        let route = matches!(extra, Extra::GatedSharedExpert).then(|| {
            let logit = self.b.matmul(x, &self.random.weight(F32, 1, width));
            let [bias, gain] = [(); 2].map(|()| self.random.gain(F32, 1));
            self.b.route(logit, RouteWeights { bias: &bias, gain: &gain }, Scoring::Sigmoid, 1)
        });
        let [gate, up] = [(); 2].map(|()| self.b.matmul(x, &self.random.weight(first, hidden, width)));
        let gated = self.b.glu(gate, up, Activation::Gelu);
        let shared = self.b.matmul(gated, &self.random.weight(down, width, hidden));
        route.map_or(shared, |route| self.b.combine(shared, route))
    }
}
