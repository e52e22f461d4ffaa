//! Each set of kernels that this processor can run, as a whole back end.
//!
//! As unit tests, these would compile every kernel a second time.

use gruffle_core::formats::{Block, SUPPORTED, Unpacked, random_tensor};
use gruffle_core::{Attention, Batch, PAGE_TOKENS, ProgramBuilder, Reference, Slots, Span, TensorType};
use gruffle_core::{Backend, CacheTypes, Executable, Limits, Program, Result, Tensor};
use gruffle_core::{Token, Value, Want, with_block};
use gruffle_cpu::Cpu;
use gruffle_suite as suite;
use half::f16;

/// Rows in a table of inputs.
const INPUTS: usize = 50;

fn cpus(threads: usize) -> impl Iterator<Item = Cpu> {
    Cpu::new(Some(threads)).unwrap().with_each_kernel_set()
}

fn finish(mut builder: ProgramBuilder, result: Value) -> Program {
    let logits = builder.select_outputs(result);
    builder.finish(logits)
}

fn multiply(inputs: &Tensor, weight: &Tensor) -> Program {
    let mut b = ProgramBuilder::default();
    let x = b.embed(inputs);
    let product = b.matmul(x, weight);
    finish(b, product)
}

fn inputs(name: &str, width: usize) -> Tensor {
    random_tensor(name, &[width, INPUTS], TensorType::F32, 1.0, name.as_bytes()[0].into())
}

fn limits(tokens: usize) -> Limits {
    let pages = tokens.div_ceil(PAGE_TOKENS);
    Limits {
        tokens,
        sequences: 1,
        outputs: tokens,
        context: tokens,
        pages,
        window_pages: 0,
        slots: 0,
        adjustments: 0,
        drafts: 0,
    }
}

/// The results for every token of one sequence, which is computed in steps of these sizes.
fn results(backend: &dyn Backend, program: &Program, steps: &[usize]) -> Vec<f32> {
    let limits = limits(steps.iter().sum());
    let mut executable = backend.load(program, limits).unwrap();
    let (mut position, mut results) = (0, Vec::new());
    for &step in steps {
        let ids = (position..position + step).map(|at| Token::Id((at % program.vocabulary()) as u32));
        let pages = (0..limits.pages as u32).collect();
        let span = Span {
            tokens: ids.collect(),
            position,
            pages,
            window_pages: Vec::new(),
            slots: Default::default(),
            long_rope: false,
            drafts: 0,
            want: Want::Logits(step),
            extras: Default::default(),
        };
        executable.submit(&Batch { spans: vec![span] }).unwrap();
        results.extend(executable.collect().unwrap().logits);
        position += step;
    }
    results
}

/// The sets of kernels share all code but their few primitives, so the slower ones run only a sample of the cases.
#[test]
fn the_op_suite_passes() {
    for (rank, cpu) in cpus(2).enumerate() {
        let cases: Vec<_> = suite::cases().into_iter().step_by(if rank == 0 { 1 } else { 7 }).collect();
        let failed = suite::run(&cpu, &cases, 2, |case, outcome| {
            if let Err(fault) = outcome {
                eprintln!("{case}: {fault}");
            }
        });
        assert_eq!(failed, 0, "on {}", cpu.describe());
    }
}

/// Random blocks never come near the limit of the 16-bit sums.
#[test]
fn the_largest_codes_times_the_largest_activations_are_exact() {
    fn extreme_rows<B: Block>() -> Vec<u8> {
        let block = |code: u8| {
            let mut parts = Unpacked::new(f16::ONE, f16::ZERO);
            parts.scales[..B::GROUPS].fill(1);
            parts.codes[..B::WEIGHTS].fill(code);
            vec![B::pack(&parts); 256 / B::WEIGHTS]
        };
        bytemuck::cast_slice(&[block(0), block(B::HIGHEST_CODE)].concat()).to_vec()
    }
    let x = bytemuck::cast_slice(&[[127.0_f32; 256], [-127.0; 256]]).to_vec();
    let x = Tensor::new("x", &[256, 2], TensorType::F32, x);
    for &kind in SUPPORTED {
        let rows = with_block!(kind, B => extreme_rows::<B>(), _ => continue);
        let program = multiply(&x, &Tensor::new("weight", &[256, 2], kind, rows));
        let steps = [1, 1, 4, 10];
        for cpu in cpus(1) {
            assert_eq!(
                results(&cpu, &program, &steps),
                results(&Reference, &program, &steps),
                "{kind}, {cpu:?}"
            );
        }
    }
}

#[test]
fn an_outlier_of_a_layer_norm_costs_a_q8_0_product_no_accuracy() {
    let vector = |name, first: f32, rest| {
        let numbers = Vec::from_iter((0..64).map(|at| if at == 0 { first } else { rest }));
        Tensor::new(name, &[64], TensorType::F32, bytemuck::cast_slice(&numbers).to_vec())
    };
    let mut b = ProgramBuilder::default();
    let x = b.embed(&inputs("x", 64));
    let x = b.layer_norm(x, &vector("gain", 1.0, 1.0), &vector("bias", 100.0, 0.0), 1e-6);
    let product = b.matmul(x, &random_tensor("weight", &[64, 40], TensorType::Q8_0, 0.1, 1));
    let program = finish(b, product);
    let exact = results(&Reference, &program, &[1, 9]);
    for cpu in cpus(1) {
        for (actual, exact) in results(&cpu, &program, &[1, 9]).into_iter().zip(&exact) {
            // Activations in int8 would have steps of 0.8 beside the outlier.
            assert!((actual - exact).abs() < 0.02, "{actual} for {exact} on {cpu:?}");
        }
    }
}

#[test]
fn a_tokens_product_does_not_depend_on_the_size_of_its_step() {
    for &kind in SUPPORTED {
        let program = multiply(&inputs("x", 1024), &random_tensor("weight", &[1024, 40], kind, 0.1, 1));
        for cpu in cpus(1) {
            assert!(
                results(&cpu, &program, &[1, 3, 7, 129]) == results(&cpu, &program, &[140]),
                "{kind}, {cpu:?}"
            );
        }
    }
}

/// Rounds of seven drafts, of which all, none or some are accepted, against a step for each token. The sequence is
/// long enough for split-KV, and crosses the ends of pages and of its window.
#[test]
fn drafts_change_no_bit_of_attention_or_of_a_recurrent_state() {
    const PROMPT: usize = 370;
    let limits = Limits { window_pages: 8, slots: 1, drafts: 7, ..limits(512) };
    let span = |position: usize, tokens: usize, right: usize, drafts, accepted| Span {
        tokens: (0..tokens)
            .map(|at| Token::Id(((position + at + usize::from(at > right)) % INPUTS) as u32))
            .collect(),
        position,
        pages: (0..8).collect(),
        window_pages: (0..8).collect(),
        slots: Slots { accepted, ..Slots::default() },
        long_rope: false,
        drafts,
        want: Want::Logits(1 + drafts),
        extras: Default::default(),
    };
    for (window, types, heads) in [(None, CacheTypes::F16, 2), (Some(300), CacheTypes::Q8_0, 6)] {
        let mut b = ProgramBuilder::default();
        let [q, k, v] =
            [("q", 32 * heads), ("k", 64), ("v", 64)].map(|(name, width)| b.embed(&inputs(name, width)));
        let small = |name, shape: &[usize]| random_tensor(name, shape, TensorType::F32, 0.5, 1);
        let v = b.conv(v, &small("taps", &[4, 64]), &small("bias", &[64]));
        let result = b.attention(q, k, v, Attention { window, types, ..Attention::new(heads, 2, 32) });
        let program = finish(b, result);
        for cpu in cpus(2) {
            let [mut plain, mut drafting] = [(); 2].map(|()| cpu.load(&program, limits).unwrap());
            let step = |executable: &mut Box<dyn Executable>, span| {
                executable.submit(&Batch { spans: vec![span] }).unwrap();
                executable.collect().unwrap().logits
            };
            for executable in [&mut plain, &mut drafting] {
                step(executable, span(0, PROMPT, PROMPT, 0, 0));
            }
            let (mut position, mut accepted) = (PROMPT, 0);
            for right in [7, 0, 3, 7, 1, 6, 2].into_iter().cycle().take(21) {
                let rows = step(&mut drafting, span(position, 8, right, 7, accepted));
                for row in rows.chunks(32 * heads).take(1 + right) {
                    assert!(row == step(&mut plain, span(position, 1, 0, 0, 0)), "{position}, {cpu:?}");
                    position += 1;
                }
                accepted = right;
            }
        }
    }
}

#[test]
fn a_table_that_is_also_a_matmuls_weight_gives_the_same_rows() {
    for &kind in SUPPORTED {
        let table = random_tensor("table", &[512, INPUTS], kind, 1.0, 1);
        let mut b = ProgramBuilder::default();
        let x = b.embed(&table);
        b.matmul(x, &table);
        let program = finish(b, x);
        let expected = results(&Reference, &program, &[INPUTS]);
        for cpu in cpus(1) {
            assert!(results(&cpu, &program, &[INPUTS]) == expected, "{kind}, {cpu:?}");
        }
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let mut b = ProgramBuilder::default();
    let [q, k, v] = [("q", 256), ("k", 64), ("v", 64)].map(|(name, width)| b.embed(&inputs(name, width)));
    let heads = b.attention(q, k, v, Attention::new(8, 2, 32));
    let product = b.matmul(heads, &random_tensor("weight", &[256, 1000], TensorType::Q4_K, 0.1, 1));
    let (program, steps) = (finish(b, product), [400, 1, 5, 1]);
    for (one, many) in cpus(1).zip(cpus(5)) {
        assert!(results(&one, &program, &steps) == results(&many, &program, &steps), "{many:?}");
    }
}

#[test]
fn a_page_of_q8_0_takes_17_bytes_for_every_32_of_f16() {
    let (mut b, cpu) = (ProgramBuilder::default(), cpus(1).next().unwrap());
    let x = b.embed(&inputs("x", 128));
    let result = b.attention(x, x, x, Attention::new(2, 2, 64));
    let program = finish(b, result);
    let page_bytes = [CacheTypes::F16, CacheTypes::Q8_0].map(|types| {
        let program = program.clone().with_cache_types(types).unwrap();
        let [one, two] =
            [1, 2].map(|pages| cpu.load(&program, Limits { pages, ..limits(1) }).unwrap().memory());
        two - one
    });
    assert_eq!(page_bytes, [32, 17].map(|bytes| bytes * 1024));
}

#[test]
fn what_cannot_be_had_is_refused_by_name() {
    let refusal = |result: Result<()>| result.unwrap_err().to_string();
    assert!(refusal(Cpu::new(Some(0)).map(drop)).contains("threads, not 0"));
    assert!(refusal(Cpu::new(Some(5000)).map(drop)).contains("threads, not 5000"));

    let cpu = cpus(1).next().unwrap();
    let exotic = Tensor::new("exotic", &[32, 1], TensorType::Q8_1, vec![0; 36]);
    assert!(refusal(cpu.load(&multiply(&inputs("x", 32), &exotic), limits(1)).map(drop)).contains("Q8_1"));

    let mut b = ProgramBuilder::default();
    let x = b.embed(&inputs("x", 32));
    let heads = b.attention(x, x, x, Attention::new(1, 1, 32));
    let vast = Limits { pages: usize::MAX / 2, ..limits(1) };
    assert!(refusal(cpu.load(&finish(b, heads), vast).map(drop)).contains("no room for the KV cache"));
}
