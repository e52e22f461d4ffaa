//! Cases for a matmul alone, in every weight type.

use gruffle_core::TensorType::{F16, NVFP4, Q4_0, Q4_K, Q6_K, Q8_0};
use gruffle_core::{ProgramBuilder, Tensor, TensorType, formats};

use crate::case::{Cases, Expect, Tolerance};
use crate::data::{Random, can_poison, poison};
use crate::script::{ALL_TOKENS, SOME_TOKENS, Scenario, program, steps};

const ONE: Tolerance = Tolerance::matmuls(1);

pub fn cases(cases: &mut Cases) {
    for &kind in formats::SUPPORTED {
        shapes(cases, kind);
        ranges(cases, kind);
    }
    for (kind, columns) in [(F16, 64), (Q8_0, 96), (Q6_K, 256)] {
        cases.add("matmul", format!("{kind}, 51865 x {columns}, as logits"), ONE, move |random| {
            let mut b = ProgramBuilder::default();
            let x = b.embed(&random.inputs(columns, 1.0));
            let x = b.select_outputs(x);
            let logits = b.matmul(x, &random.weight(kind, 51_865, columns));
            steps(random, b.finish(logits), &[1, 5, 35])
        });
    }
    // These shapes have more of the largest tiles than a GPU has SMs.
    for kind in [Q4_0, Q4_K] {
        add_shape(cases, kind, 8456, 256, &[1, 190, 530], "many tiles");
    }
    // These rows are too long for the GEMV of `dp4a`, and then for that of any tier.
    for columns in [32_768, 131_072] {
        add_shape(cases, Q4_K, 20, columns, &[1, 3, 9], "rows beyond a GEMV");
    }
    for (kind, rows, columns) in [(Q4_K, 130, 4096), (Q8_0, 300, 576)] {
        cases.add("matmul", format!("{kind}, {rows} x {columns}, 200 repeats"), ONE, move |random| {
            let (inputs, weight) = (random.inputs(columns, 1.0), random.weight(kind, rows, columns));
            Scenario { plays: 200, ..multiply(random, &inputs, &weight, &[1, 8, 40]) }
        });
    }
}

fn shapes(cases: &mut Cases, kind: TensorType) {
    add_shape(cases, kind, 136, 512, ALL_TOKENS, "1 to 600 tokens");
    for rows in [1, 2, 3, 15, 16, 17, 127, 128, 129, 255, 256, 257] {
        add_shape(cases, kind, rows, 256, SOME_TOKENS, "row edges");
    }
    let columns = (1..=33).map(|n| 32 * n).chain([172, 1280, 2304]);
    for columns in columns.filter(|columns| columns % kind.block_weights() == 0) {
        add_shape(cases, kind, 24, columns, SOME_TOKENS, "column edges");
    }
    add_shape(cases, kind, 20, 14336, SOME_TOKENS, "long rows");
    add_shape(cases, kind, 24, 768, &[1, 1], "lone tokens");
}

fn add_shape(
    cases: &mut Cases,
    kind: TensorType,
    rows: usize,
    columns: usize,
    tokens: &'static [usize],
    why: &str,
) {
    cases.add("matmul", format!("{kind}, {rows} x {columns}, {why}"), ONE, move |random| {
        let (inputs, weight) = (random.inputs(columns, 1.0), random.weight(kind, rows, columns));
        multiply(random, &inputs, &weight, tokens)
    });
}

fn ranges(cases: &mut Cases, kind: TensorType) {
    const ROWS: usize = 72;
    const COLUMNS: usize = 512;
    for std in [1e-5, 0.02, 100.0].into_iter().filter(|_| formats::can_quantize(kind)) {
        cases.add("matmul", format!("{kind}, quantized weights of {std:e}"), ONE, move |random| {
            let values = random.gaussian(ROWS * COLUMNS, std);
            let (inputs, weight) = (random.inputs(COLUMNS, 1.0), random.tensor(kind, COLUMNS, &values));
            multiply(random, &inputs, &weight, SOME_TOKENS)
        });
    }
    // These sizes make the scales subnormal. With any less, the scales of the larger blocks would be zero.
    let tiny = match kind {
        NVFP4 => 4e-3,
        _ if kind.block_weights() > 32 => 3e-4,
        _ => 1e-5,
    };
    for std in [tiny, 100.0] {
        cases.add("matmul", format!("{kind}, random blocks of {std:e}"), ONE, move |random| {
            let (inputs, weight) = (random.inputs(COLUMNS, 1.0), random.blocks(kind, ROWS, COLUMNS, std));
            multiply(random, &inputs, &weight, SOME_TOKENS)
        });
    }
    cases.add("matmul", format!("{kind}, extreme inputs"), ONE, move |random| {
        let (inputs, weight) = (random.extreme_inputs(COLUMNS), random.weight(kind, ROWS, COLUMNS));
        multiply(random, &inputs, &weight, &[&[1; 24], SOME_TOKENS].concat())
    });
    cases.add("matmul", format!("{kind}, rows of zero weights"), ONE, move |random| {
        let (inputs, weight) = (random.inputs(COLUMNS, 1.0), with_zero_rows(random, kind, ROWS, COLUMNS));
        multiply(random, &inputs, &weight, SOME_TOKENS)
    });
    // Rounding the first product to integers for the second must not lose the NaN.
    for tokens in [1, 40].into_iter().filter(|_| can_poison(kind)) {
        cases.add(
            "matmul",
            format!("{kind}, NaN in a weight, step of {tokens}"),
            Expect::Refusal,
            move |random| {
                let mut b = ProgramBuilder::default();
                let x = b.embed(&random.inputs(256, 1.0));
                let x = b.matmul(x, &poison(&random.weight(kind, 256, 256), 37));
                let result = b.matmul(x, &random.weight(kind, 16, 256));
                steps(random, program(b, result), &[tokens])
            },
        );
    }
}

/// Every fifth row is zero: as the quantizer writes that, or else in every byte.
fn with_zero_rows(random: &mut Random, kind: TensorType, rows: usize, columns: usize) -> Tensor {
    if formats::can_quantize(kind) {
        let mut values = random.gaussian(rows * columns, 0.02);
        values.chunks_mut(columns).step_by(5).for_each(|row| row.fill(0.0));
        return random.tensor(kind, columns, &values);
    }
    let blocks = random.blocks(kind, rows, columns, 0.02);
    let mut data = blocks.data.to_vec();
    data.chunks_mut(blocks.row_bytes()).step_by(5).for_each(|row| row.fill(0));
    Tensor::new(&blocks.name, &blocks.shape, kind, data)
}

fn multiply(random: &mut Random, inputs: &Tensor, weight: &Tensor, tokens: &[usize]) -> Scenario {
    let mut b = ProgramBuilder::default();
    let x = b.embed(inputs);
    let result = b.matmul(x, weight);
    steps(random, program(b, result), tokens)
}
