//! Fits an even grid of values to one group of weights, by weighted least squares.

use std::marker::PhantomData;

use super::block::Block;

/// Sums are kept in this many lanes, in a fixed order, so that they vectorise and are the same everywhere.
const LANES: usize = 8;
/// The most weights in a group.
const MAX_GROUP: usize = 32;

/// The values `step * level - offset`, where a level is a code less the format's zero.
#[derive(Clone, Copy, Default)]
pub(super) struct Grid {
    pub step: f32,
    pub offset: f32,
}

/// Sums for fitting x = a * u - b * v, each term multiplied by its weight's importance.
#[derive(Clone, Copy, Default)]
pub(super) struct Sums {
    uu: f64,
    uv: f64,
    vv: f64,
    ux: f64,
    vx: f64,
}

impl Sums {
    /// Adds a group's sums, its u multiplied by `scale` and its v by `min`.
    pub fn add(&mut self, group: Self, scale: f64, min: f64) {
        self.uu += group.uu * scale * scale;
        self.uv += group.uv * scale * min;
        self.vv += group.vv * min * min;
        self.ux += group.ux * scale;
        self.vx += group.vx * min;
    }

    /// The best a and b as a step and an offset, and by how much they lower the error of all zeros.
    pub fn solve(self, allow_offset: impl Fn(f64) -> bool) -> (Grid, f64) {
        let Self { uu, uv, vv, ux, vx } = self;
        let determinant = uu * vv - uv * uv;
        let both = ((ux * vv - vx * uv) / determinant, (ux * uv - vx * uu) / determinant);
        // Where u is nearly constant, rounding errors would decide between a and b.
        let (a, b) = match both {
            (a, b) if determinant > 1e-4 * uu * vv && allow_offset(b) => (a, b),
            _ if uu > 0.0 => (ux / uu, 0.0),
            _ if vv > 0.0 && allow_offset(-vx) => (0.0, -vx / vv),
            _ => (0.0, 0.0),
        };
        (Grid { step: a as f32, offset: b as f32 }, a * ux - b * vx)
    }
}

/// The weights that share a scale, and how much the error of each counts.
pub(super) struct Group<'a, B> {
    weights: &'a [f32],
    importance: [f32; MAX_GROUP],
    /// The sums that do not depend on the levels.
    constant: Sums,
    format: PhantomData<B>,
}

impl<'a, B: Block> Group<'a, B> {
    const LOWEST: f32 = B::LOWEST_CODE as f32 - B::ZERO as f32;
    const HIGHEST: f32 = ((1 << B::BITS) - 1 - B::ZERO as i32) as f32;

    /// Weighs each error by the size of its weight. Plain least squares clips large weights, which costs a model
    /// more than it gains.
    pub fn new(weights: &'a [f32]) -> Self {
        let importance = [0.0; MAX_GROUP];
        let constant = Sums::default();
        let mut group = Self { weights, importance, constant, format: PhantomData };
        let [squares] = group.sum(|x, _| [x * x]);
        let typical = (squares / B::GROUP as f32).sqrt();
        for (importance, x) in group.importance.iter_mut().zip(weights) {
            *importance = typical + x.abs();
        }
        let [vv, vx] = group.sum(|x, importance| [importance, importance * x]).map(f64::from);
        if B::HAS_MINS {
            group.constant = Sums { vv, vx, ..constant };
        }
        group
    }

    /// The best grid that a search finds, whatever the format can store of it.
    pub fn fit(&self) -> Grid {
        let (low, high) = self.weights.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| {
            (if x < low { x } else { low }, if x > high { x } else { high })
        });
        // Groups that share a dmin share its sign.
        let any_offset = B::GROUPS == 1;
        let low = if any_offset { low } else { low.min(0.0) };
        let start = |stretch: f32| {
            if B::HAS_MINS {
                let step = (high - low) / (Self::HIGHEST + stretch);
                Grid { step, offset: step * stretch / 2.0 - low }
            } else {
                // There are more levels below zero than above, so the largest weight goes there.
                Grid { step: if high > -low { high } else { low } / (Self::LOWEST - stretch), offset: 0.0 }
            }
        };
        let refit = |grid| self.sums(grid).solve(|offset| any_offset || offset >= 0.0);
        let fits = Self::stretches().map(|stretch| refit(start(stretch)));
        let (best, _) = fits.fold((start(0.0), 0.0), |best, fit| if fit.1 > best.1 { fit } else { best });
        if low == high { start(0.0) } else { refit(best).0 }
    }

    /// By how many levels the weights' range overshoots the grid's, in each start of the search.
    fn stretches() -> impl Iterator<Item = f32> {
        let (first, spacing, count) = match (B::HAS_MINS, B::BITS) {
            (true, _) => (-1.2, 0.2, 13),
            (false, ..=5) => (-1.4, 0.2, 12),
            (false, _) => (-4.0, 0.3, 16),
        };
        (0..count).map(move |index| first + spacing * index as f32)
    }

    /// The sums for the levels that the weights take on a grid.
    #[inline]
    pub fn sums(&self, grid: Grid) -> Sums {
        let level = Self::leveller(grid);
        let [uu, uv, ux] = self.sum(|x, importance| {
            let level = level(x);
            let weighted = importance * level;
            [weighted * level, if B::HAS_MINS { weighted } else { 0.0 }, weighted * x]
        });
        Sums { uu: uu.into(), uv: uv.into(), ux: ux.into(), ..self.constant }
    }

    /// The weighted squared error of the weights on a grid.
    #[inline]
    pub fn error(&self, grid: Grid) -> f32 {
        let level = Self::leveller(grid);
        let [error] = self.sum(|x, importance| {
            let miss = grid.step * level(x) - grid.offset - x;
            [importance * miss * miss]
        });
        error
    }

    pub fn write_codes(&self, grid: Grid, codes: &mut [u8]) {
        let level = Self::leveller(grid);
        for (code, &x) in codes.iter_mut().zip(self.weights) {
            *code = (level(x) + f32::from(B::ZERO)) as u8;
        }
    }

    /// A function from a weight to its nearest level.
    #[inline]
    fn leveller(grid: Grid) -> impl Fn(f32) -> f32 {
        // Adding this magic number rounds to an integer, for which baseline x86 has no instruction.
        const ROUNDER: f32 = (3 << 22) as f32;
        let inverse = if grid.step.is_normal() { grid.step.recip() } else { 0.0 };
        move |x| {
            let level = if B::HAS_MINS { x + grid.offset } else { x } * inverse;
            let level = if level > Self::LOWEST { level } else { Self::LOWEST };
            let level = if level < Self::HIGHEST { level } else { Self::HIGHEST };
            level + ROUNDER - ROUNDER
        }
    }

    /// Sums each of the terms that a weight and its importance give.
    #[inline]
    fn sum<const N: usize>(&self, terms: impl Fn(f32, f32) -> [f32; N]) -> [f32; N] {
        let mut columns = [[0.0; MAX_GROUP]; N];
        for (index, (&x, &importance)) in self.weights[..B::GROUP].iter().zip(&self.importance).enumerate() {
            for (column, term) in columns.iter_mut().zip(terms(x, importance)) {
                column[index] = term;
            }
        }
        columns.map(|column| {
            let mut lanes = [0.0; LANES];
            for chunk in column[..B::GROUP].chunks_exact(LANES) {
                lanes.iter_mut().zip(chunk).for_each(|(lane, term)| *lane += term);
            }
            let [a, b, c, d] = std::array::from_fn(|lane| lanes[lane] + lanes[lane + LANES / 2]);
            (a + c) + (b + d)
        })
    }
}
