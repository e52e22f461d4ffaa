//! Cases for the ops that a back end may fuse into the matmul after them, and for scales, biases and soft caps.

use gruffle_core::TensorType::{F16, F32, NVFP4, Q4_0, Q4_K, Q8_0};
use gruffle_core::{Activation, Pairing, ProgramBuilder, Runs, TensorType};

use super::attention::{chunks, shape};
use super::elementwise::rope;
use crate::case::{Cases, Tolerance};
use crate::data::Random;
use crate::script::{Scenario, Script, program, steps};

const TOKENS: &[usize] = &[1, 2, 5, 13, 70, 261];

pub fn cases(cases: &mut Cases) {
    for (kind, width) in [(Q4_K, 256), (Q8_0, 6432), (F16, 172)] {
        for branches in [1, 2] {
            let description = format!("post-norm residual of {branches}, {kind} and F32 matmuls of {width}");
            cases.add("layer", description, Tolerance::matmuls(1), move |random| {
                post_norm(random, kind, width, branches)
            });
        }
    }
    for (kind, groups) in [(Q4_K, 2), (Q4_0, 49), (F16, 3)] {
        let description = format!("gated norm of {groups} x 128, {kind} matmul");
        cases.add("layer", description, Tolerance::matmuls(1), move |random| {
            gated(random, kind, 128 * groups, Activation::Silu, true)
        });
    }
    for (kind, width, activation) in [(Q4_K, 512, Activation::Sigmoid), (F16, 172, Activation::ClampedSilu)] {
        let description = format!("{activation:?} gate of {width}, {kind} matmul");
        cases.add("layer", description, Tolerance::matmuls(1), move |random| {
            gated(random, kind, width, activation, false)
        });
    }
    let tolerance = Tolerance { matmuls: 4, ..Tolerance::ATTENTION };
    cases.add("layer", "attention with a bias on each matmul but one", tolerance, biased_attention);
    cases.add(
        "layer",
        "feed-forward with scales, and a soft cap",
        Tolerance::matmuls(4),
        scaled_feed_forward,
    );
}

/// The gate's and up's products would overflow f16 if their bound left out the scales.
fn scaled_feed_forward(random: &mut Random) -> Scenario {
    const WIDTH: usize = 128;
    let mut b = ProgramBuilder::default();
    let x = b.embed(&random.inputs(WIDTH, 1.0));
    let mut linear = |b: &mut ProgramBuilder, x, rows, scale| {
        let product = b.matmul(x, &random.weight(NVFP4, rows, WIDTH));
        b.scale(product, scale)
    };
    let [gate, up] = [3.0, -1e5].map(|scale| linear(&mut b, x, WIDTH, scale));
    let product = b.glu(gate, up, Activation::Silu);
    let logits = linear(&mut b, product, 75, 1e-5);
    let logits = b.bias(logits, &random.blocks(F32, 1, 75, 0.3));
    let result = b.soft_cap(logits, 2.0);
    steps(random, program(b, result), TOKENS)
}

/// A residual update that two matmuls read, each through a norm of its own, and that is needed after them too.
fn post_norm(random: &mut Random, kind: TensorType, width: usize, branches: usize) -> Scenario {
    const ROWS: usize = 40;
    let mut b = ProgramBuilder::default();
    let [residual, first, second] = [1.0, 30.0, 0.01].map(|std| b.embed(&random.inputs(width, std)));
    let mut norm = |b: &mut ProgramBuilder, x| b.rms_norm(x, &random.gain(F32, width), 1e-5);
    let mut update = first;
    if branches == 2 {
        let [first, second] = [first, second].map(|x| norm(&mut b, x));
        update = b.add(first, second);
    }
    let update = norm(&mut b, update);
    let x = b.add(residual, update);
    let x = b.scale(x, 0.7);
    let [normed, other] = [(); 2].map(|()| norm(&mut b, x));
    let other = b.scale(other, 0.5);
    let products =
        [(normed, kind), (other, F32)].map(|(x, kind)| b.matmul(x, &random.weight(kind, ROWS, width)));
    let kept = b.columns(x, Runs { start: width - ROWS, length: ROWS, period: width });
    // Sums could be fused into the matmuls, which would keep these from running side by side.
    let [first, second] = products.map(|product| b.glu(product, kept, Activation::Identity));
    let result = b.add(first, second);
    steps(random, program(b, result), TOKENS)
}

fn gated(
    random: &mut Random,
    kind: TensorType,
    width: usize,
    activation: Activation,
    normed: bool,
) -> Scenario {
    let mut b = ProgramBuilder::default();
    let [gate, mut up] = [(); 2].map(|()| b.embed(&random.inputs(width, 3.0)));
    if normed {
        up = b.group_norm(up, &random.blocks(F32, width / 128, 128, 1.0), 1e-6);
    }
    let product = b.glu(gate, up, activation);
    let result = b.matmul(product, &random.weight(kind, 75, width));
    steps(random, program(b, result), TOKENS)
}

fn biased_attention(random: &mut Random) -> Scenario {
    const WIDTH: usize = 160;
    let shape = shape(4, 2, 64);
    let mut b = ProgramBuilder::default();
    let x = b.embed(&random.inputs(WIDTH, 0.05));
    let normed = b.rms_norm(x, &random.gain(F32, WIDTH), 1e-5);
    let mut linear = |b: &mut ProgramBuilder, x, rows, has_bias: bool| {
        let product = b.matmul(x, &random.weight(Q8_0, rows, b.program().width(x)));
        if has_bias { b.bias(product, &random.blocks(F32, 1, rows, 0.3)) } else { product }
    };
    let [queries, keys, values] = shape.widths();
    let [q, k, v] = [(queries, true), (keys, false), (values, true)]
        .map(|(rows, bias)| linear(&mut b, normed, rows, bias));
    let [q, k] = [q, k].map(|x| b.rope(x, &rope(64, 32, Pairing::Halves)));
    let attended = b.attention(q, k, v, shape);
    let update = linear(&mut b, attended, WIDTH, true);
    let result = b.add(x, update);
    chunks(Script::new(random, program(b, result)))
}
