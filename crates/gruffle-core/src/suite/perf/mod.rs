//! How long an op takes on a back end, at the sizes of an 8B model.
//!
//! A back end runs only whole steps. So a benchmark times a chain of copies of its op, each with weights of
//! its own so that they come from memory, and takes off the time of the same step without them.

mod experts;

use std::time::{Duration, Instant};

use super::attention::{describe, shape};
use super::data::{INPUTS, Random};
use super::elementwise::rope;
use super::recurrent::{self, Decay};
use super::script::{Script, Sequence, program};
use super::{ScanPoint, ScanSample, Scenario};
use crate::TensorType::{F32, Q4_0, Q4_K, Q6_K, Q8_0};
use crate::{
    Activation, Attention, Backend, Batch, Delta, Draw, Executable, PAGE_TOKENS, Pairing, ProgramBuilder,
    Result,
};
use crate::{Scan, Tensor, TensorType, Value, Want, formats};

const WIDTH: usize = 4096;
const HIDDEN: usize = 14336;
const VOCABULARY: usize = 128_256;

/// A chain grows until it takes this long, or reaches one of the two limits below.
const CHAIN_TIME: Duration = Duration::from_millis(20);
const CHAIN_COPIES: usize = 32;
const CHAIN_BYTES: usize = 1 << 30;
/// A step is repeated for this long, and at least twice.
const REPEAT_TIME: Duration = Duration::from_millis(100);
/// Over ten times a server's last-level cache.
const READ_BYTES: usize = 4 << 30;

/// One op at one size.
pub struct Benchmark {
    /// One of [`OPS`](super::OPS).
    pub op: &'static str,
    /// Its shape and types.
    pub description: String,
    /// Rows in the step.
    pub tokens: usize,
    /// The least that it must read and write, with activations as f32.
    pub bytes: usize,
    /// Its multiplications and additions, where it is a product of matrices.
    pub flops: Option<usize>,
    /// The scan to time as a call by itself, on a back end that has one.
    pub call: Option<ScanPoint>,
    most_copies: usize,
    build: Box<BuildChain>,
}

/// Makes a chain of so many copies. The last batch is the one to time.
type BuildChain = dyn Fn(&mut Random, usize) -> Scenario;

impl Benchmark {
    /// The name of [`read`](Self::read), which is no op of a program.
    pub const READ: &str = "read";

    /// Reading memory and nothing else: the bound on every op that streams weights.
    pub fn read() -> Self {
        let description = format!("{} GiB of memory", READ_BYTES >> 30);
        Self::chain(Self::READ, description, 1, READ_BYTES, |_, _, x, _| x)
    }

    /// The time of one copy, at its best. Zero if that is lost in the noise of a step.
    pub fn measure(&self, backend: &dyn Backend) -> Result<Duration> {
        if self.op == Self::READ {
            return backend.time_read(self.bytes);
        }
        let sample = self.call.map(|call| ScanSample::random(call.shape, vec![call.tokens; call.sequences]));
        if let Some(time) = sample.and_then(|sample| backend.time_scan(&sample)) {
            return time;
        }
        let time = |copies| fastest(backend, &(self.build)(&mut Random::named(self.op), copies));
        let bare = time(0)?;
        let one = time(1)?.saturating_sub(bare);
        let wanted = CHAIN_TIME.div_duration_f64(one) as usize;
        match wanted.min(self.most_copies).min(CHAIN_BYTES / self.bytes) {
            0 | 1 => Ok(one),
            copies => Ok(time(copies)?.saturating_sub(bare) / copies as u32),
        }
    }

    /// A selective scan of so many sequences of so many tokens.
    pub(super) fn scan(decay: Decay, shape: Scan, tokens: usize, sequences: usize) -> Self {
        let width = shape.heads * shape.head_size;
        let build = Box::new(move |random: &mut Random, copies| {
            let mut b = ProgramBuilder::default();
            let x = b.embed(&random.inputs(width, 1.0));
            // A quick decay keeps a chain from overflowing.
            let result = recurrent::scan(random, &mut b, x, (decay, shape), 10.0, copies);
            let mut script = Script::new(random, program(b, result));
            (0..sequences)
                .for_each(|_| _ = script.span(&mut Sequence::default(), tokens, Want::Token(Draw::GREEDY)));
            script.step();
            script.finish()
        });
        let row = 2 * width + shape.heads + 2 * shape.groups * shape.state_size;
        Self {
            op: "scan",
            description: recurrent::describe(decay, shape),
            tokens: tokens * sequences,
            bytes: sequences * (tokens * row + width * shape.state_size) * size_of::<f32>(),
            flops: None,
            call: None,
            most_copies: CHAIN_COPIES,
            build,
        }
    }

    /// An op whose copies each take the result of the one before, which is `WIDTH` wide.
    fn chain(
        op: &'static str,
        description: String,
        tokens: usize,
        bytes: usize,
        link: impl Fn(&mut Random, &mut ProgramBuilder, Value, usize) -> Value + 'static,
    ) -> Self {
        let build = Box::new(move |random: &mut Random, copies| {
            let mut b = ProgramBuilder::default();
            let x = b.embed(&random.inputs(WIDTH, 1.0));
            let result = link(random, &mut b, x, copies);
            step_at(Script::new(random, program(b, result)), 0, tokens)
        });
        Self { op, description, tokens, bytes, flops: None, call: None, most_copies: CHAIN_COPIES, build }
    }
}

/// Every benchmark, for steps of so many tokens.
pub fn benchmarks(tokens: usize) -> Vec<Benchmark> {
    let mut all = Vec::from(elementwise(tokens));
    all.extend(gates(tokens));
    all.extend(formats::SUPPORTED.iter().map(|&kind| matmul(kind, HIDDEN, WIDTH, tokens)));
    for kind in [Q4_0, Q8_0, Q4_K, Q6_K] {
        let shapes = [(WIDTH / 4, WIDTH), (WIDTH, WIDTH), (WIDTH, HIDDEN)];
        all.extend(shapes.map(|(rows, columns)| matmul(kind, rows, columns, tokens)));
    }
    all.extend([0, 512, 4096].map(|depth| attention(depth, tokens)));
    all.extend(attention_variants(tokens));
    all.extend(experts::benchmarks(tokens));
    all.extend(state_space(tokens));
    all.extend([Q4_0, Q4_K].map(|kind| feed_forward(kind, tokens)));
    all.push(experts::layer(tokens));
    if tokens == 1 {
        let filtered = Draw { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, ..Draw::GREEDY };
        all.extend([sample("greedy", Draw::GREEDY), sample("top-k, top-p and min-p", filtered)]);
    }
    all
}

fn elementwise(tokens: usize) -> [Benchmark; 7] {
    let (wide, matrix) = (|| format!("width {WIDTH}"), tokens * WIDTH * size_of::<f32>());
    [
        Benchmark::chain("embed", format!("{Q4_K}, {}, summed", wide()), tokens, 2 * matrix, |r, b, x, n| {
            (0..n).fold(x, |x, _| {
                let rows = b.embed(&r.blocks(Q4_K, INPUTS, WIDTH, 1.0));
                b.add(x, rows)
            })
        }),
        Benchmark::chain("rms_norm", wide(), tokens, 2 * matrix, |random, b, x, copies| {
            (0..copies).fold(x, |x, _| b.rms_norm(x, &random.gain(F32, WIDTH), 1e-5))
        }),
        Benchmark::chain("add", wide(), tokens, 3 * matrix, |_, b, x, copies| {
            (0..copies).fold(x, |sum, _| b.add(sum, x))
        }),
        Benchmark::chain("bias", wide(), tokens, 2 * matrix, |random, b, x, copies| {
            (0..copies).fold(x, |x, _| b.bias(x, &random.gain(F32, WIDTH)))
        }),
        Benchmark::chain("scale", wide(), tokens, 2 * matrix, |_, b, x, copies| {
            (0..copies).fold(x, |x, _| b.scale(x, -1.0))
        }),
        Benchmark::chain("soft_cap", wide(), tokens, 2 * matrix, |_, b, x, copies| {
            (0..copies).fold(x, |x, _| b.soft_cap(x, 30.0))
        }),
        Benchmark::chain("rope", wide(), tokens, 2 * matrix, |_, b, x, copies| {
            (0..copies).fold(x, |x, _| b.rope(x, &rope(128, 64, Pairing::Adjacent)))
        }),
    ]
}

/// Each gate is such that its chain neither overflows nor fades.
fn gates(tokens: usize) -> [Benchmark; 6] {
    use Activation::*;
    [(Silu, 1.2785), (Gelu, 1.1447), (Relu, 1.0), (Sigmoid, 9.0), (Identity, 1.0), (ClampedSilu, 0.5)].map(
        |(activation, gate)| {
            let (description, bytes) = (
                format!("{activation:?}, width {WIDTH}").to_lowercase(),
                3 * tokens * WIDTH * size_of::<f32>(),
            );
            Benchmark::chain(
                activation.unit_name(),
                description,
                tokens,
                bytes,
                move |random, b, x, copies| {
                    let gate = b.embed(&random.tensor(F32, WIDTH, &vec![gate; INPUTS * WIDTH]));
                    (0..copies).fold(x, |up, _| b.glu(gate, up, activation))
                },
            )
        },
    )
}

fn state_space(tokens: usize) -> [Benchmark; 6] {
    let shape = Delta { heads: WIDTH / 128, key_heads: 16, key_size: 128, value_size: 128 };
    let bytes = |state: usize| (2 * tokens + state) * WIDTH * size_of::<f32>();
    let scan = |decay, shape| Benchmark::scan(decay, shape, tokens, 1);
    [
        Benchmark::chain(
            "group_norm",
            format!("8 x {}", WIDTH / 8),
            tokens,
            bytes(0),
            |random, b, x, copies| {
                (0..copies).fold(x, |x, _| b.group_norm(x, &random.blocks(F32, 8, WIDTH / 8, 1.0), 1e-5))
            },
        ),
        Benchmark::chain(
            "conv",
            format!("4 taps, width {WIDTH}"),
            tokens,
            bytes(3),
            |random, b, x, copies| (0..copies).fold(x, |x, _| recurrent::conv(random, b, x, 4, WIDTH)),
        ),
        Benchmark::chain(
            "linear_conv",
            format!("3 taps, width {WIDTH}"),
            tokens,
            bytes(2),
            |random, b, x, copies| {
                (0..copies)
                    .fold(x, |x, _| b.linear_conv(x, &random.weight(F32, WIDTH, 3), &random.gain(F32, WIDTH)))
            },
        ),
        Benchmark::chain(
            "delta",
            "32/16 heads of 128, keys of 128".into(),
            tokens,
            bytes(128),
            move |random, b, v, copies| recurrent::delta(random, b, v, shape, 0.1, copies),
        ),
        scan(Decay::PerElement, recurrent::shape(WIDTH, 1, 16, 1)),
        scan(Decay::PerHead, recurrent::shape(WIDTH / 64, 64, 128, 1)),
    ]
}

/// The products are summed, as into a residual stream, so that a back end can neither drop nor merge them.
fn matmul(kind: TensorType, rows: usize, columns: usize, tokens: usize) -> Benchmark {
    let build = Box::new(move |random: &mut Random, copies| {
        let mut b = ProgramBuilder::default();
        let [x, mut sum] = [columns, rows].map(|width| b.embed(&random.inputs(width, 1.0)));
        let weight = random.weight(kind, rows, columns);
        for copy in 0..copies {
            let product = b.matmul(x, &renamed(&weight, copy));
            sum = b.add(sum, product);
        }
        step_at(Script::new(random, program(b, sum)), 0, tokens)
    });
    Benchmark {
        op: "matmul",
        description: format!("{kind}, {rows} x {columns}"),
        tokens,
        bytes: weight_bytes(kind, rows * columns) + tokens * (rows + columns) * size_of::<f32>(),
        flops: Some(2 * rows * columns * tokens),
        call: None,
        most_copies: CHAIN_COPIES,
        build,
    }
}

fn feed_forward(kind: TensorType, tokens: usize) -> Benchmark {
    let description = format!("feed-forward {kind}, {WIDTH} x {HIDDEN}");
    let bytes = weight_bytes(kind, 3 * WIDTH * HIDDEN) + 2 * tokens * WIDTH * size_of::<f32>();
    let chain = Benchmark::chain("layer", description, tokens, bytes, move |random, b, x, copies| {
        let (widening, down) = (random.weight(kind, HIDDEN, WIDTH), random.weight(kind, WIDTH, HIDDEN));
        (0..copies).fold(x, |x, copy| {
            let normed = b.rms_norm(x, &random.gain(F32, WIDTH), 1e-5);
            let [gate, up] = [0, 1].map(|half| b.matmul(normed, &renamed(&widening, 2 * copy + half)));
            let gated = b.glu(gate, up, Activation::Silu);
            let update = b.matmul(gated, &renamed(&down, copy));
            b.add(x, update)
        })
    });
    Benchmark { flops: Some(6 * WIDTH * HIDDEN * tokens), ..chain }
}

fn attention(depth: usize, tokens: usize) -> Benchmark {
    let shape = shape(32, 8, 128);
    let kv_width = shape.kv_heads * shape.head_size;
    let build = Box::new(move |random: &mut Random, copies| {
        let mut b = ProgramBuilder::default();
        let [q, k, v] = [WIDTH, kv_width, kv_width].map(|width| b.embed(&random.inputs(width, 1.0)));
        let result = (0..copies).fold(q, |q, _| b.attention(q, k, v, shape));
        step_at(Script::new(random, program(b, result)), depth, tokens)
    });
    Benchmark {
        op: "attention",
        description: format!("{}, depth {depth}", describe(shape)),
        tokens,
        bytes: 2 * (depth + tokens) * kv_width * size_of::<u16>() + 2 * tokens * WIDTH * size_of::<f32>(),
        flops: Some(2 * WIDTH * tokens * (2 * depth + tokens + 1)),
        call: None,
        most_copies: CHAIN_COPIES,
        build,
    }
}

/// Each reads as much of the cache as plain attention does at `DEPTH`.
fn attention_variants(tokens: usize) -> [Benchmark; 3] {
    const DEPTH: usize = 512;
    let variant =
        |op,
         window: Option<usize>,
         link: fn(&mut Random, &mut ProgramBuilder, [Value; 4], Attention) -> Value| {
            let (shape, depth) =
                (Attention { window, ..shape(32, 8, 128) }, if window.is_some() { 8 * DEPTH } else { DEPTH });
            let build = Box::new(move |random: &mut Random, copies| {
                let mut b = ProgramBuilder::default();
                let [q, k, v] = shape.widths().map(|width| b.embed(&random.inputs(width, 1.0)));
                let first = b.attention(q, k, v, shape);
                let result = (0..copies).fold(first, |q, _| link(random, &mut b, [q, k, v, first], shape));
                step_at(Script::new(random, program(b, result)), depth, tokens)
            });
            let plain = attention(DEPTH, tokens);
            let flops = window.map_or(plain.flops, |window| Some(4 * WIDTH * tokens * window));
            Benchmark {
                op,
                description: format!("{}, depth {depth}", describe(shape)),
                flops,
                build,
                ..plain
            }
        };
    [
        variant("sliding_window", Some(DEPTH), |_, b, [q, k, v, _], shape| b.attention(q, k, v, shape)),
        variant("attention_sinks", None, |random, b, [q, k, v, _], shape| {
            b.attention_with_sinks([q, k, v], Some(&random.gain(F32, shape.heads)), shape)
        }),
        variant("shared_attention", None, |_, b, [q, _, _, first], _| b.shared_attention(q, first)),
    ]
}

/// Draws cannot be chained. The step without one wants nothing.
fn sample(name: &str, draw: Draw) -> Benchmark {
    let build = Box::new(move |random: &mut Random, copies| {
        let mut b = ProgramBuilder::default();
        let logits = b.embed(&random.blocks(F32, 1, VOCABULARY, 2.5));
        let want = if copies == 0 { Want::Nothing } else { Want::Token(draw.clone()) };
        let mut script = Script::new(random, program(b, logits));
        script.span(&mut Sequence::default(), 1, Want::Token(draw.clone())).step();
        script.span(&mut Sequence::default(), 1, want).step();
        script.finish()
    });
    let (description, bytes) = (format!("{VOCABULARY} logits, {name}"), VOCABULARY * size_of::<f32>());
    Benchmark { op: "sample", description, tokens: 1, bytes, flops: None, call: None, most_copies: 1, build }
}

/// A step of `tokens`, after as many as it takes to fill `depth` positions with pages that all differ.
fn step_at(mut script: Script, depth: usize, tokens: usize) -> Scenario {
    let pages = (0..depth / PAGE_TOKENS).flat_map(|_| script.filled_pages(1)).collect();
    script.span(&mut Sequence::after(pages), tokens, Want::Token(Draw::GREEDY)).step();
    script.finish()
}

/// The same bytes as another weight, of which a back end keeps another copy.
fn renamed(weight: &Tensor, copy: usize) -> Tensor {
    Tensor::new(format!("{}.{copy}", weight.name), &weight.shape, weight.kind, weight.data.clone())
}

fn weight_bytes(kind: TensorType, weights: usize) -> usize {
    weights / kind.block_weights() * kind.block_bytes()
}

fn fastest(backend: &dyn Backend, scenario: &Scenario) -> Result<Duration> {
    let mut executable = backend.load(&scenario.program, scenario.limits)?;
    let (timed, setup) = scenario.batches.split_last().expect("a benchmark has a step");
    setup.iter().try_for_each(|batch| time(&mut *executable, batch).map(drop))?;
    // The first run may compile kernels and touch fresh memory.
    let mut best = time(&mut *executable, timed)?;
    let start = Instant::now();
    loop {
        best = best.min(time(&mut *executable, timed)?);
        if start.elapsed() > REPEAT_TIME {
            return Ok(best);
        }
    }
}

fn time(executable: &mut dyn Executable, batch: &Batch) -> Result<Duration> {
    let start = Instant::now();
    executable.submit(batch)?;
    executable.collect()?;
    Ok(start.elapsed())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::Op;

    #[test]
    fn each_op_has_a_benchmark() {
        let ops: HashSet<_> = benchmarks(1).iter().map(|benchmark| benchmark.op).collect();
        assert_eq!(ops, super::super::OPS.iter().copied().collect());
    }

    #[test]
    fn a_chain_does_the_work_that_it_is_credited_with() {
        let benchmark = matmul(Q4_0, 48, 64, 5);
        let scenario = (benchmark.build)(&mut Random::named("chain"), 3);
        let weights = scenario.program.ops().filter_map(|(_, op)| match op {
            Op::Matmul { weight, .. } => Some(weight),
            _ => None,
        });
        assert_eq!(weights.collect::<HashSet<_>>().len(), 3);
        assert_eq!((scenario.batches[0].tokens(), benchmark.flops), (5, Some(30_720)));

        let scenario = (attention(512, 7).build)(&mut Random::named("chain"), 2);
        let span = &scenario.batches.last().unwrap().spans[0];
        assert_eq!((span.position, span.pages.iter().collect::<HashSet<_>>().len()), (512, 9));
    }
}
