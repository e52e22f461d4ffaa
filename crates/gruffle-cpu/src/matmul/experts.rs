//! The matmul of a mixture of experts.
//!
//! The step's choices are sorted by expert and their inputs gathered, which leaves one ordinary product for each
//! expert that was chosen. These run as one job, and an expert that nobody chose is not read. A lone token needs no
//! sorting or gathering, so its products read and write the program's values in place.

use std::iter;

use bytemuck::cast_slice_mut;
use gruffle_core::{Experts, Limits, Op, Program, Result};

use super::job::{Part, compute};
use super::rounded::{Rounded, round_tile};
use super::{Glu, Panels, STRIP, TILE};
use crate::elementwise::{self, each_row};
use crate::memory::{Buffer, Matrix, lines};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, vectorised};

/// Room for any one matmul, with a row for each choice in the order of the experts.
pub struct Scratch {
    inputs: Buffer<Line>,
    rounded: Buffer<Rounded>,
    results: Buffer<Line>,
}

impl Scratch {
    pub fn new(program: &Program, limits: Limits) -> Result<Self> {
        let mut most = [0; 3];
        for (value, op) in program.ops() {
            let Op::ExpertMatmul { weight, experts: Experts { count, chosen }, .. } = op else { continue };
            let (choices, columns) = (limits.tokens * chosen, program.weight(weight).columns());
            let rounded = (choices + count * TILE) * (columns / STRIP);
            let sizes = [choices * lines(columns), rounded, choices * lines(program.width(value) / chosen)];
            most = [0, 1, 2].map(|index| most[index].max(sizes[index]));
        }
        Ok(Self {
            inputs: Buffer::new(&[most[0]], "activations")?,
            rounded: Buffer::new(&[most[1]], "activations")?,
            results: Buffer::new(&[most[2]], "activations")?,
        })
    }

    pub fn memory(&self) -> usize {
        self.inputs.bytes() + self.rounded.bytes() + self.results.bytes()
    }
}

/// All experts' weights.
pub struct Bank<'a, F> {
    /// Gives an expert's matrix.
    pub matrix: F,
    pub bias: Option<&'a [f32]>,
    pub columns: usize,
    pub rows: usize,
}

/// Multiplies `x` by the chosen experts of several banks of one shape, each into its own result. With a `glu`,
/// they are its gate and its up.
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
    let (inputs, strips) = (x.width / columns, if quantized { columns / STRIP } else { 0 });
    let rounded = &mut scratch.rounded[..inputs * strips];
    round(simd, x, rounded);

    let next =
        |result: &mut &'a mut [Line]| result.split_off_mut(..lines(rows)).expect("a part for each choice");
    let mut parts = Vec::with_capacity(chosen * products.len());
    for (&expert, input) in route.row(0)[..chosen].iter().zip((0..inputs).cycle()) {
        Part::push_all(
            &mut parts,
            Matrix { lines: &x.lines[input * lines(columns)..][..lines(columns)], width: columns },
            &rounded[input * strips..][..strips],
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
    // Choice c is token c / chosen's.
    let chosen = route.width / 2;
    let expert = |choice: usize| route.row(choice / chosen)[choice % chosen] as usize;
    let mut sorted = Vec::from_iter(0..route.rows() * chosen);
    sorted.sort_by_key(|&choice| expert(choice));

    each_row(pool, &mut scratch.inputs[..sorted.len() * lines(columns)], columns, |place, row| {
        let (token, start) = (sorted[place] / chosen, sorted[place] % chosen * columns % x.width);
        row[..columns].copy_from_slice(&x.row(token)[start..][..columns]);
        row[columns..].fill(0.0);
    });

    let (mut inputs, mut rounded, mut results) =
        (&*scratch.inputs, &mut *scratch.rounded, &mut *scratch.results);
    let groups = sorted.chunk_by(|&a, &b| expert(a) == expert(b)).map(|choices| {
        let (weight, count) = (matrix(expert(choices[0])), choices.len());
        let strips = if weight.is_quantized() { columns / STRIP } else { 0 };
        let tiled = if count == 1 { 1 } else { count.next_multiple_of(TILE) };
        let x = Matrix { lines: inputs.split_off(..count * lines(columns))?, width: columns };
        Some((
            weight,
            x,
            rounded.split_off_mut(..tiled * strips)?,
            results.split_off_mut(..count * lines(rows))?,
        ))
    });
    let mut groups: Vec<_> = groups.collect::<Option<_>>().expect("the scratch holds every choice");
    pool.chunks(&mut groups, 1, |_, group| round(simd, group[0].1, group[0].2));
    let mut parts = Vec::with_capacity(groups.len());
    for (weight, x, rounded, result) in groups {
        Part::push_all(&mut parts, x, rounded, iter::once((weight, result)), None);
    }
    compute(simd, pool, &parts);

    let (results, mut places) = (Matrix { lines: &scratch.results, width: rows }, vec![0; sorted.len()]);
    sorted.iter().enumerate().for_each(|(place, &choice)| places[choice] = place);
    each_row(pool, result, chosen * rows, |token, row| {
        row[chosen * rows..].fill(0.0);
        for (part, choice) in row.chunks_mut(rows).zip(token * chosen..(token + 1) * chosen) {
            part.copy_from_slice(results.unpadded(places[choice]));
            if let Some(bias) = bias {
                part.iter_mut().zip(&bias[expert(choice) * rows..]).for_each(|(sum, bias)| *sum += bias);
            }
        }
    });
}

fn round<S: Simd>(simd: S, x: Matrix, rounded: &mut [Rounded]) {
    if x.rows() == 1 {
        return vectorised!(simd, round_tile::<1>(x, 0, cast_slice_mut(rounded)));
    }
    // A matrix of floats has no strips to round.
    for (index, tile) in cast_slice_mut(rounded).chunks_mut((x.width / STRIP).max(1)).enumerate() {
        vectorised!(simd, round_tile::<TILE>(x, index * TILE, tile));
    }
}
