//! The grouped GEMM of a mixture of experts.
//!
//! The step's assignments of tokens to experts are sorted by expert and their inputs gathered, which leaves one
//! ordinary matmul for each expert that was chosen. These run as one job, and an expert that nobody chose is not
//! read. A single token needs no sorting or gathering, so its matmuls read and write the program's values in place.

use std::{array, iter};

use bytemuck::cast_slice_mut;
use gruffle_core::{Experts, Limits, Op, Program, Result, WeightId};

use super::job::{Glu, Part, compute};
use super::rounded::{Rounded, round_tile};
use super::tiling::{BLOCK_K, TILE};
use super::weights::{Panels, Weights};
use crate::elementwise::{self, each_row};
use crate::memory::{Backing, Buffer, Matrix, lines};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, vectorised};

/// Room for any one grouped GEMM, with a row for each assignment in the order of the experts.
pub struct Scratch {
    inputs: Buffer<Line>,
    rounded: Buffer<Rounded>,
    results: Buffer<Line>,
}

impl Scratch {
    pub fn new(program: &Program, limits: Limits, backing: Backing) -> Result<Self> {
        let mut max_sizes = [0; 3];
        for (value, op) in program.ops() {
            let (weight, count, chosen) = match op {
                Op::ExpertMatmul { weight, experts: Experts { count, chosen }, .. } => {
                    (weight, count, chosen)
                }
                Op::HeadMatmul { weight, heads, .. } => (weight, heads, heads),
                _ => continue,
            };
            let assignments = limits.tokens * chosen;
            let columns = program.weight(weight).columns();
            let rounded = (assignments + count * TILE) * (columns / BLOCK_K);
            let sizes =
                [assignments * lines(columns), rounded, assignments * lines(program.width(value) / chosen)];
            max_sizes = [0, 1, 2].map(|index| max_sizes[index].max(sizes[index]));
        }
        Ok(Self {
            inputs: Buffer::new(&[max_sizes[0]], "activations", backing)?,
            rounded: Buffer::new(&[max_sizes[1]], "activations", backing)?,
            results: Buffer::new(&[max_sizes[2]], "activations", backing)?,
        })
    }

    pub fn memory(&self) -> usize {
        self.inputs.bytes() + self.rounded.bytes() + self.results.bytes()
    }
}

/// All experts' weights.
pub struct Bank<'a, F> {
    /// Gives an expert's matrix.
    matrix: F,
    bias: Option<&'a [f32]>,
    columns: usize,
    rows: usize,
}

/// The bank of a weight that holds so many matrices.
pub fn bank<'a>(
    program: &'a Program,
    weights: &'a Weights,
    weight: WeightId,
    count: usize,
    bias: Option<&'a [f32]>,
) -> Bank<'a, impl Fn(usize) -> Panels<'a>> {
    let tensor = program.weight(weight);
    let matrix = move |expert| weights.of_expert(program, weight, expert).expect("it is repacked");
    Bank { matrix, bias, columns: tensor.columns(), rows: tensor.rows() / count }
}

/// Multiplies `x` by the chosen experts of several banks of one shape, each into its own result. With a `glu`, the
/// banks are its gate and up projections.
pub fn multiply<'a, S: Simd, F: Fn(usize) -> Panels<'a>>(
    simd: S,
    pool: &mut Pool,
    scratch: &mut Scratch,
    [x, route]: [Matrix; 2],
    mut products: Vec<(Bank<F>, &'a mut [Line])>,
    glu: Option<Glu<'a>>,
) {
    let in_place = |Bank { bias, columns, rows, .. }: &Bank<F>| {
        x.rows() == 1 && bias.is_none() && columns.is_multiple_of(LANES) && rows.is_multiple_of(LANES)
    };
    if products.iter().all(|(bank, _)| in_place(bank)) {
        return multiply_lone(simd, pool, scratch, [x, route], products, glu);
    }
    for (bank, result) in &mut products {
        multiply_sorted(simd, pool, scratch, [x, route], bank, result);
    }
    if let (Some(Glu { activation, result }), [(bank, gate), (_, up)]) = (glu, &products[..]) {
        let [gate, up] = [gate, up].map(|lines| Matrix { lines, width: route.width / 2 * bank.rows });
        each_row(pool, result, gate.width, |token, row| {
            elementwise::glu(simd, gate.row(token), up.row(token), activation, row)
        });
    }
}

/// Multiplies each head of `x` by its matrix, as a mixture in which every token goes through all experts in order.
pub fn multiply_heads<'a, S: Simd>(
    simd: S,
    pool: &mut Pool,
    scratch: &mut Scratch,
    x: Matrix,
    bank: Bank<impl Fn(usize) -> Panels<'a>>,
    result: &'a mut [Line],
) {
    let width = 2 * x.width / bank.columns;
    let route =
        Vec::from_iter((0..lines(width)).map(|line| array::from_fn(|lane| (line * LANES + lane) as f32)));
    let routes = Matrix { lines: &route.repeat(x.rows()), width };
    multiply(simd, pool, scratch, [x, routes], vec![(bank, result)], None)
}

fn multiply_lone<'a, S: Simd>(
    simd: S,
    pool: &mut Pool,
    scratch: &mut Scratch,
    [x, route]: [Matrix; 2],
    mut products: Vec<(Bank<impl Fn(usize) -> Panels<'a>>, &'a mut [Line])>,
    mut glu: Option<Glu<'a>>,
) {
    let (&Bank { columns, rows, .. }, chosen) = (&products[0].0, route.width / 2);
    let quantized = products.iter().any(|(bank, _)| (bank.matrix)(0).is_quantized());
    let inputs = x.width / columns;
    let k_blocks = if quantized { columns / BLOCK_K } else { 0 };
    let rounded = &mut scratch.rounded[..inputs * k_blocks];
    round(simd, x, rounded);

    let next = |result: &mut &'a mut [Line]| {
        result.split_off_mut(..lines(rows)).expect("a part for each assignment")
    };
    let mut parts = Vec::with_capacity(chosen * products.len());
    for (&expert, input) in route.row(0)[..chosen].iter().zip((0..inputs).cycle()) {
        Part::push_all(
            &mut parts,
            Matrix { lines: &x.lines[input * lines(columns)..][..lines(columns)], width: columns },
            &rounded[input * k_blocks..][..k_blocks],
            products.iter_mut().map(|(bank, result)| ((bank.matrix)(expert as usize), next(result))),
            glu.as_mut().map(|glu| Glu { activation: glu.activation, result: next(&mut glu.result) }),
        );
    }
    compute(simd, pool, &parts);
}

fn multiply_sorted<'a, S: Simd>(
    simd: S,
    pool: &mut Pool,
    scratch: &mut Scratch,
    [x, route]: [Matrix; 2],
    &Bank { ref matrix, bias, columns, rows }: &Bank<impl Fn(usize) -> Panels<'a>>,
    result: &mut [Line],
) {
    // Assignment a belongs to token a / chosen.
    let chosen = route.width / 2;
    let expert = |assignment: usize| route.row(assignment / chosen)[assignment % chosen] as usize;
    let mut sorted = Vec::from_iter(0..route.rows() * chosen);
    sorted.sort_by_key(|&assignment| expert(assignment));

    each_row(pool, &mut scratch.inputs[..sorted.len() * lines(columns)], columns, |place, row| {
        let token = sorted[place] / chosen;
        let start = sorted[place] % chosen * columns % x.width;
        row[..columns].copy_from_slice(&x.row(token)[start..][..columns]);
        row[columns..].fill(0.0);
    });

    let (mut inputs, mut rounded, mut results) =
        (&*scratch.inputs, &mut *scratch.rounded, &mut *scratch.results);
    let groups = sorted.chunk_by(|&a, &b| expert(a) == expert(b)).map(|assignments| {
        let weight = matrix(expert(assignments[0]));
        let count = assignments.len();
        let k_blocks = if weight.is_quantized() { columns / BLOCK_K } else { 0 };
        let tiled = if count == 1 { 1 } else { count.next_multiple_of(TILE) };
        let x = Matrix { lines: inputs.split_off(..count * lines(columns))?, width: columns };
        Some((
            weight,
            x,
            rounded.split_off_mut(..tiled * k_blocks)?,
            results.split_off_mut(..count * lines(rows))?,
        ))
    });
    let mut groups: Vec<_> = groups.collect::<Option<_>>().expect("the scratch holds every assignment");
    pool.chunks(&mut groups, 1, |_, group| round(simd, group[0].1, group[0].2));
    let mut parts = Vec::with_capacity(groups.len());
    for (weight, x, rounded, result) in groups {
        Part::push_all(&mut parts, x, rounded, iter::once((weight, result)), None);
    }
    compute(simd, pool, &parts);

    let results = Matrix { lines: &scratch.results, width: rows };
    let mut places = vec![0; sorted.len()];
    sorted.iter().enumerate().for_each(|(place, &assignment)| places[assignment] = place);
    each_row(pool, result, chosen * rows, |token, row| {
        row[chosen * rows..].fill(0.0);
        for (part, assignment) in row.chunks_mut(rows).zip(token * chosen..(token + 1) * chosen) {
            part.copy_from_slice(results.unpadded(places[assignment]));
            if let Some(bias) = bias {
                part.iter_mut().zip(&bias[expert(assignment) * rows..]).for_each(|(sum, bias)| *sum += bias);
            }
        }
    });
}

fn round<S: Simd>(simd: S, x: Matrix, rounded: &mut [Rounded]) {
    if x.rows() == 1 {
        return vectorised!(simd, round_tile::<1>(x, 0, cast_slice_mut(rounded)));
    }
    // A matrix of floats has no k-blocks to round.
    for (index, tile) in cast_slice_mut(rounded).chunks_mut((x.width / BLOCK_K).max(1)).enumerate() {
        vectorised!(simd, round_tile::<TILE>(x, index * TILE, tile));
    }
}
