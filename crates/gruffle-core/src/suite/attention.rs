//! Cases for attention over the paged cache, with queries, keys and values straight from tables.

use super::data::Random;
use super::script::{ALL_TOKENS, Script, Sequence, program, steps};
use super::{Cases, Expect, Scenario, Tolerance};
use crate::TensorType::F32;
use crate::{Attention, Program, ProgramBuilder, Value, Want};

/// Scores then spread by 2, so that a few positions dominate, as in real models.
const USUAL: [f32; 3] = [2.0, 1.0, 1.0];

type Plot = fn(Script) -> Scenario;

pub fn cases(cases: &mut Cases) {
    plain(cases);
    variants(cases);
}

fn plain(cases: &mut Cases) {
    let mut add = |shape: Attention, stds: [f32; 3], name: &str, plot: Plot| {
        cases.add("attention", format!("{}, {name}", describe(shape)), Tolerance::ATTENTION, move |random| {
            let program = attend(random, shape, stds);
            plot(Script::new(random, program))
        });
    };
    let head_sizes = [8, 16, 64, 80, 96, 100, 128, 256, 512].map(|head_size| shape(4, 2, head_size));
    let groups = [(3, 3, 64), (9, 3, 64), (8, 2, 128), (8, 1, 128), (32, 1, 64)];
    for shape in
        head_sizes.into_iter().chain(groups.map(|(heads, kv_heads, size)| shape(heads, kv_heads, size)))
    {
        add(shape, USUAL, "a prompt in odd chunks", chunks);
        add(shape, USUAL, "short spans at depth", depths);
    }
    for shape in [shape(3, 1, 64), shape(4, 1, 128), shape(2, 2, 80)] {
        add(shape, USUAL, "a long chunk among decoding sequences", mixed);
        add(shape, USUAL, "70 sequences", crowd);
        add(shape, USUAL, "reused pages", reuse);
        add(shape, [0.0, 1.0, 1.0], "equal scores", depths);
        add(shape, [2e-3, 1e3, 1e4], "large keys and values", chunks);
        add(Attention { scale: 1.0, ..shape }, [0.15, 1.0, 1.0], "a scale of 1", chunks);
    }
    add(shape(2, 1, 64), USUAL, "200 repeats", |script| Scenario { plays: 200, ..reuse(script) });
    add(shape(2, 1, 128), USUAL, "a long chunk at depth", |mut script| {
        let filled = script.filled_pages(8);
        let mut sequence = script.deep(&filled, 1500);
        script.all(&mut sequence, 300).step();
        script.finish()
    });
    cases.add("attention", "prompts of 1 to 600 tokens", Tolerance::ATTENTION, |random| {
        let program = attend(random, shape(2, 1, 64), USUAL);
        steps(random, program, ALL_TOKENS)
    });
    for (name, stds) in [("keys", [1.0, 1e5, 1.0]), ("values", [1.0, 1.0, 1e5])] {
        cases.add("attention", format!("{name} beyond f16"), Expect::Refusal, move |random| {
            let program = attend(random, shape(2, 1, 64), stds);
            steps(random, program, &[5])
        });
    }
}

fn variants(cases: &mut Cases) {
    let plots: [(_, Plot); 3] =
        [("odd chunks", chunks), ("short spans at depth", depths), ("mixed steps", mixed)];
    for (name, plot) in plots {
        for (window, head_size) in [(1, 64), (24, 16), (64, 64), (65, 128), (700, 256), (100, 512)] {
            let shape = Attention { window: Some(window), ..shape(4, 2, head_size) };
            let description = format!("{}, window {window}, {name}", describe(shape));
            cases.add("sliding_window", description, Tolerance::ATTENTION, move |random| {
                let program = attend(random, shape, USUAL);
                plot(Script::new(random, program))
            });
        }
        cases.add(
            "sliding_window",
            format!("among layers without, {name}"),
            Tolerance::ATTENTION,
            move |random| {
                let mut b = ProgramBuilder::default();
                let [first, second] = [None, Some(24)].map(|window| {
                    let shape = Attention { window, ..shape(4, 2, 16) };
                    let [q, k, v] = inputs(random, &mut b, shape, USUAL);
                    b.attention(q, k, v, shape)
                });
                let result = b.add(first, second);
                plot(Script::new(random, program(b, result)))
            },
        );
        // Sinks of 200 lie far above and far below every score.
        for size in [4.0, 200.0] {
            cases.add(
                "attention_sinks",
                format!("sinks of {size}, {name}"),
                Tolerance::ATTENTION,
                move |random| {
                    let (mut b, shape) = (ProgramBuilder::default(), shape(4, 2, 64));
                    let inputs = inputs(random, &mut b, shape, USUAL);
                    let sinks = random.tensor(F32, 4, &[1.0, -1.0, 0.0, 1.5].map(|sign| sign * size));
                    let result = b.attention_with_sinks(inputs, Some(&sinks), shape);
                    plot(Script::new(random, program(b, result)))
                },
            );
        }
        cases.add("shared_attention", name, Tolerance::ATTENTION, move |random| {
            let program = share(random, USUAL[0]);
            plot(Script::new(random, program))
        });
    }
    cases.add("shared_attention", "queries beyond f16", Expect::Refusal, |random| {
        let program = share(random, 1e5);
        steps(random, program, &[5])
    });
}

/// Another attention lies between the one that stores and the one that shares.
fn share(random: &mut Random, query_std: f32) -> Program {
    let (mut b, shape) = (ProgramBuilder::default(), shape(4, 2, 64));
    let [stored, between] = [(); 2].map(|()| {
        let [q, k, v] = inputs(random, &mut b, shape, USUAL);
        b.attention(q, k, v, shape)
    });
    let q = b.embed(&random.inputs(shape.heads * shape.head_size, query_std));
    let shared = b.shared_attention(q, stored);
    let result = b.add(shared, between);
    program(b, result)
}

pub fn shape(heads: usize, kv_heads: usize, head_size: usize) -> Attention {
    Attention::new(heads, kv_heads, head_size)
}

pub fn describe(shape: Attention) -> String {
    format!("{}/{} heads of {}", shape.heads, shape.kv_heads, shape.head_size)
}

fn inputs(random: &mut Random, b: &mut ProgramBuilder, shape: Attention, stds: [f32; 3]) -> [Value; 3] {
    [0, 1, 2].map(|index| b.embed(&random.inputs(shape.widths()[index], stds[index])))
}

fn attend(random: &mut Random, shape: Attention, stds: [f32; 3]) -> Program {
    let mut b = ProgramBuilder::default();
    let [q, k, v] = inputs(random, &mut b, shape, stds);
    let result = b.attention(q, k, v, shape);
    program(b, result)
}

/// Chunks that start and end inside pages and on their edges.
pub fn chunks(mut script: Script) -> Scenario {
    let mut sequence = Sequence::default();
    for tokens in [1, 2, 7, 53, 1, 1, 17, 131, 1, 3] {
        script.all(&mut sequence, tokens).step();
    }
    script.finish()
}

fn depths(mut script: Script) -> Scenario {
    let filled = script.filled_pages(6);
    let mut sequences = [255, 1024, 3001].map(|position| script.deep(&filled, position));
    for tokens in [1, 1, 5] {
        sequences.iter_mut().for_each(|sequence| _ = script.all(sequence, tokens).step());
    }
    sequences.iter_mut().for_each(|sequence| _ = script.all(sequence, 1));
    script.step().all(&mut sequences[1], 19).step();
    script.finish()
}

pub fn mixed(mut script: Script) -> Scenario {
    let filled = script.filled_pages(4);
    let mut running: Vec<_> = (0..20).map(|index| script.deep(&filled, 1 + index * 47)).collect();
    let mut prompt = Sequence::default();
    for (place, tokens) in [(20, 201), (0, 77), (9, 2)] {
        let (before, after) = running.split_at_mut(place);
        before.iter_mut().for_each(|sequence| _ = script.all(sequence, 1));
        script.all(&mut prompt, tokens);
        after.iter_mut().for_each(|sequence| _ = script.all(sequence, 1));
        script.step();
    }
    script.finish()
}

pub fn crowd(mut script: Script) -> Scenario {
    let mut sequences = vec![Sequence::default(); 70];
    for longest in [12, 1, 3, 1] {
        for sequence in &mut sequences {
            let tokens = 1 + script.random.below(longest);
            script.all(sequence, tokens);
        }
        script.step();
        script.random.shuffle(&mut sequences);
    }
    script.finish()
}

/// What an earlier sequence left beyond a span's end must not count.
fn reuse(mut script: Script) -> Scenario {
    let [mut first, mut second, mut third] = <[Sequence; 3]>::default();
    script.span(&mut first, 192, Want::Logits(2)).step().release(first);
    script.all(&mut second, 1).all(&mut third, 70).step();
    script.all(&mut third, 1).all(&mut second, 20).step();
    script.all(&mut second, 1).step();
    script.finish()
}
