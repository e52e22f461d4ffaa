//! One quantizer for every block format.
//!
//! 1. Each group gets the grid that suits it best ([`Group::fit`]).
//! 2. `d` and `dmin` are set so that the largest step and offset just fit the integer scales and mins.
//! 3. Each group takes the best of the integer scales and mins around its ideal, by its true error.
//! 4. `d` and `dmin` are fitted again to the whole block, and kept if that lowers the error.

use half::f16;

use super::block::{Block, Unpacked};
use super::fit::{Grid, Group, Sums};

/// No format stores a weight this large, and up to here the sums of the search cannot overflow.
const TOO_LARGE: f32 = 1e9;

/// Quantizes whole blocks. Returns `None` if a block's `d` or `dmin` overflows.
pub(super) fn quantize<B: Block>(weights: &[f32], blocks: &mut [B]) -> Option<()> {
    if weights.iter().fold(false, |found, weight| found | (weight.abs() >= TOO_LARGE)) {
        return None;
    }
    let (mut groups, mut ideals) = (Vec::new(), Vec::new());
    for (block, weights) in blocks.iter_mut().zip(weights.chunks_exact(B::WEIGHTS)) {
        groups.clear();
        groups.extend(weights.chunks_exact(B::GROUP).map(Group::<B>::new));
        ideals.clear();
        ideals.extend(groups.iter().map(Group::fit));

        let mut parts = cover::<B>(&ideals)?;
        if B::GROUPS > 1 {
            let error = choose_integers(&groups, &ideals, &mut parts);
            refit(&groups, error, &mut parts);
        }
        for (index, (group, codes)) in groups.iter().zip(parts.codes.chunks_exact_mut(B::GROUP)).enumerate() {
            group.write_codes(grid(parts.d, parts.dmin, parts.scales[index], parts.mins[index]), codes);
        }
        *block = B::pack(&parts);
    }
    Some(())
}

fn grid(d: f16, dmin: f16, scale: i8, min: u8) -> Grid {
    Grid { step: d.to_f32() * f32::from(scale), offset: dmin.to_f32() * f32::from(min) }
}

/// The `d` and `dmin` with which the widest integers reach the widest grid.
fn cover<B: Block>(ideals: &[Grid]) -> Option<Unpacked> {
    let widest = |part: fn(&Grid) -> f32| {
        ideals.iter().map(part).fold(0.0_f32, |widest, x| if x.abs() > widest.abs() { x } else { widest })
    };
    let scale = if *B::SCALES.start() < 0 { *B::SCALES.start() } else { *B::SCALES.end() };
    let min = *B::MINS.end();
    let d = round_scale(widest(|grid| grid.step) / f32::from(scale));
    let dmin = round_scale(widest(|grid| grid.offset) / f32::from(min.max(1)));
    let mut parts = Unpacked::new(d, dmin);
    parts.scales[..B::GROUPS].fill(scale);
    parts.mins[..B::GROUPS].fill(min);
    (d.is_finite() && dmin.is_finite()).then_some(parts)
}

/// Rounds a scale to f16. A subnormal's nearest value may be far too small and would clip weights, so those round
/// away from zero.
fn round_scale(exact: f32) -> f16 {
    let nearest = f16::from_f32(exact);
    let clips = nearest.to_f32().abs() < 0.999 * exact.abs();
    f16::from_bits(nearest.to_bits() + u16::from(clips))
}

/// Sets the scales and mins, and returns the block's error.
fn choose_integers<B: Block>(groups: &[Group<B>], ideals: &[Grid], parts: &mut Unpacked) -> f32 {
    let (d, dmin) = (parts.d.to_f32(), parts.dmin.to_f32());
    let around = |ideal: f32, lowest: i32, highest: i32| {
        let nearest = ((ideal + 0.5_f32.copysign(ideal)) as i32).clamp(lowest, highest);
        (nearest - 1).max(lowest)..=(nearest + 1).min(highest)
    };
    let mut total = 0.0;
    for (index, (group, ideal)) in groups.iter().zip(ideals).enumerate() {
        let mut least = f32::INFINITY;
        for scale in around(ideal.step / d, (*B::SCALES.start()).into(), (*B::SCALES.end()).into()) {
            let step = d * scale as f32;
            // Keep the middle of the grid in place as its step changes.
            let offset = ideal.offset + (step - ideal.step) * ((1 << B::BITS) - 1) as f32 / 2.0;
            for min in around(offset / dmin, (*B::MINS.start()).into(), (*B::MINS.end()).into()) {
                let error = group.error(Grid { step, offset: dmin * min as f32 });
                if error < least {
                    (least, parts.scales[index], parts.mins[index]) = (error, scale as i8, min as u8);
                }
            }
        }
        total += least;
    }
    total
}

fn refit<B: Block>(groups: &[Group<B>], error: f32, parts: &mut Unpacked) {
    let members = || groups.iter().zip(parts.scales).zip(parts.mins);
    let mut sums = Sums::default();
    for ((group, scale), min) in members() {
        sums.add(group.sums(grid(parts.d, parts.dmin, scale, min)), scale.into(), min.into());
    }
    let (fit, _) = sums.solve(|_| true);
    let (d, dmin) = (f16::from_f32(fit.step), f16::from_f32(fit.offset));
    // An overflow makes the error infinite or NaN, and so loses.
    if members().map(|((group, scale), min)| group.error(grid(d, dmin, scale, min))).sum::<f32>() < error {
        (parts.d, parts.dmin) = (d, dmin);
    }
}
