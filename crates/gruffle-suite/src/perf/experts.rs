//! Benchmarks of a mixture of experts, at the sizes of a 30B model of which 3B are active.

use gruffle_core::TensorType::{F32, Q4_K};
use gruffle_core::{Activation, Experts, ProgramBuilder, Runs, Value};

use super::benchmark::{Benchmark, CHAIN_COPIES, renamed, step_at, weight_bytes};
use crate::cases::experts::{any_route, route_logits};
use crate::data::{INPUTS, Random};
use crate::script::{Script, program};

const EXPERTS: Experts = Experts { count: 128, chosen: 8 };
const WIDTH: usize = 2048;
const HIDDEN: usize = 768;

pub fn benchmarks(tokens: usize) -> [Benchmark; 6] {
    let Experts { count, chosen } = EXPERTS;
    let floats = |columns: usize| tokens * columns * size_of::<f32>();
    let matmul = |op, has_bias: bool| {
        let description = format!("{Q4_K}, {chosen} of {count} x {HIDDEN} x {WIDTH}");
        let bytes =
            weight_bytes(Q4_K, count.min(tokens * chosen) * HIDDEN * WIDTH) + floats(WIDTH + chosen * HIDDEN);
        let products =
            summed(op, description, tokens, bytes, [WIDTH, chosen * HIDDEN], move |random, b, x| {
                let route = any_route(random, b, EXPERTS);
                let weight = random.weight(Q4_K, count * HIDDEN, WIDTH);
                let bias = has_bias.then(|| random.blocks(F32, count, HIDDEN, 1.0));
                Box::new(move |b: &mut ProgramBuilder, copy| {
                    b.expert_matmul(x, route, &renamed(&weight, copy), bias.as_ref())
                })
            });
        Benchmark { flops: Some(2 * tokens * chosen * HIDDEN * WIDTH), ..products }
    };
    [
        matmul("expert_matmul", false),
        matmul("expert_bias", true),
        summed(
            "route",
            format!("{chosen} of {count}"),
            tokens,
            floats(count),
            [count, 2 * chosen],
            move |_, _, logits| {
                Box::new(move |b, _| route_logits(&mut Random::named("route"), b, logits, chosen))
            },
        ),
        summed(
            "expert_scale",
            format!("{chosen} parts of {HIDDEN}"),
            tokens,
            floats(2 * chosen * HIDDEN),
            [chosen * HIDDEN; 2],
            move |random, b, x| {
                let route = any_route(random, b, EXPERTS);
                let factors = random.gain(F32, count);
                Box::new(move |b, _| b.expert_scale(x, route, &factors))
            },
        ),
        summed(
            "combine",
            format!("{chosen} parts of {WIDTH}"),
            tokens,
            floats((chosen + 1) * WIDTH),
            [chosen * WIDTH, WIDTH],
            |random, b, x| {
                let route = any_route(random, b, EXPERTS);
                Box::new(move |b, _| b.combine(x, route))
            },
        ),
        summed(
            "columns",
            format!("half of {}", 2 * WIDTH),
            tokens,
            floats(2 * WIDTH),
            [2 * WIDTH, WIDTH],
            |_, _, x| Box::new(move |b, _| b.columns(x, Runs { start: 0, length: 128, period: 256 })),
        ),
    ]
}

/// A whole block of experts. Each copy goes to others than those before it, so they come from memory.
pub fn layer(tokens: usize) -> Benchmark {
    let Experts { count, chosen } = EXPERTS;
    let teams = count / chosen;
    let copies_per_bank = teams / tokens.min(teams);
    let build = Box::new(move |random: &mut Random, copies| {
        let mut b = ProgramBuilder::default();
        let mut x = b.embed(&random.inputs(WIDTH, 1.0));
        let (widening, down) =
            (random.weight(Q4_K, count * HIDDEN, WIDTH), random.weight(Q4_K, count * WIDTH, HIDDEN));
        for copy in 0..copies {
            let is_chosen = |at: usize| at % count / chosen == (at / count + copy * tokens) % teams;
            let logits = Vec::from_iter((0..INPUTS * count).map(|at| f32::from(is_chosen(at))));
            let logits = b.embed(&random.tensor(F32, count, &logits));
            let route = route_logits(random, &mut b, logits, chosen);
            let bank = copy / copies_per_bank;
            let normed = b.rms_norm(x, &random.gain(F32, WIDTH), 1e-5);
            let [gate, up] =
                [0, 1].map(|half| b.expert_matmul(normed, route, &renamed(&widening, 2 * bank + half), None));
            let gated = b.glu(gate, up, Activation::Silu);
            let parts = b.expert_matmul(gated, route, &renamed(&down, bank), None);
            let update = b.combine(parts, route);
            x = b.add(x, update);
        }
        step_at(Script::new(random, program(b, x)), 0, tokens)
    });
    Benchmark {
        op: "layer",
        description: format!("experts {Q4_K}, {chosen} of {count} x {WIDTH} x {HIDDEN}"),
        tokens,
        bytes: weight_bytes(Q4_K, 3 * count.min(tokens * chosen) * WIDTH * HIDDEN)
            + 2 * tokens * WIDTH * size_of::<f32>(),
        flops: Some(6 * tokens * chosen * WIDTH * HIDDEN),
        call: None,
        max_copies: 3 * teams,
        build,
    }
}

/// Adds a copy of an op, given its number.
type AddCopy = Box<dyn Fn(&mut ProgramBuilder, usize) -> Value>;

/// An op whose result is not as wide as its input. The copies are summed, so that a back end cannot drop them.
fn summed(
    op: &'static str,
    description: String,
    tokens: usize,
    bytes: usize,
    widths: [usize; 2],
    prepare: impl Fn(&mut Random, &mut ProgramBuilder, Value) -> AddCopy + 'static,
) -> Benchmark {
    let build = Box::new(move |random: &mut Random, copies| {
        let mut b = ProgramBuilder::default();
        let [x, start] = widths.map(|width| b.embed(&random.inputs(width, 1.0)));
        let copy = prepare(random, &mut b, x);
        let sum = (0..copies).fold(start, |sum, index| {
            let result = copy(&mut b, index);
            b.add(sum, result)
        });
        step_at(Script::new(random, program(b, sum)), 0, tokens)
    });
    let description = format!("{description}, summed");
    Benchmark { op, description, tokens, bytes, flops: None, call: None, max_copies: CHAIN_COPIES, build }
}
