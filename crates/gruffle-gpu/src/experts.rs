//! Mixtures of experts: how a step's choices are lined up, and the memory for that. See `kernels/experts/`.

use gruffle_core::{Error, Experts, Limits, Result};

use crate::driver::Address;
use crate::kernel::{TOKEN_PADDING, args};
use crate::plan::{Plan, Sink, Stage, Work};
use crate::projection::{Packed, Projector, Widths};
use crate::resources::{Allocate, Fill, constant};
use crate::target::Target;
use crate::tiling::Tile;

/// The rows of the tiles, to which each expert's are padded.
pub const EXPERT_ROWS: usize = 128;
/// The fewest tokens of a tile, and the most.
const NARROWEST: usize = 8;
const WIDEST: usize = 128;
/// A block has a thread for each.
const MOST_EXPERTS: usize = 1024;

/// How a step's choices stand in line.
#[derive(Clone, Copy, Debug)]
pub struct Lineup {
    pub tile: Tile,
    pub choices: usize,
    /// A lone token's choices differ, so they stand in line as they come.
    pub needs_sort: bool,
    /// Each expert's run is padded to a multiple of this, since an epilogue may write so far.
    pub padding: usize,
    /// The most that any routing takes, like the next.
    pub places: usize,
    pub tiles: usize,
}

impl Lineup {
    pub fn new(tokens: usize, Experts { count, chosen }: Experts, target: &Target) -> Self {
        // An expert that has more tokens than a tile is unpacked again, so there is room for twice the mean.
        let widths = Tile::of(target.tier).iter().map(|tile| tile.tokens);
        let (choices, widest) = (tokens * chosen, widths.fold(NARROWEST, usize::max).min(WIDEST));
        let width = (2 * choices).div_ceil(count).min(tokens).next_power_of_two().clamp(NARROWEST, widest);
        let (padding, busy) = (width.min(TOKEN_PADDING), count.min(choices));
        let runs = |unit: usize| (choices + busy * (unit - 1)) / unit;
        Self {
            tile: Tile { rows: EXPERT_ROWS, tokens: width },
            choices,
            needs_sort: tokens > 1,
            padding,
            places: runs(padding) * padding,
            tiles: runs(width),
        }
    }
}

/// What all of a plan's mixtures share.
#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    sorted: args::Sorted,
    /// That of any step of one token, but for its tiles.
    single: args::Sorted,
    pub projector: Projector,
    pub gated: Packed,
    /// The last projection's rows.
    pub results: Address,
}

impl Scratch {
    /// None if the plan has no experts. `widths` are those of their matrices.
    pub fn allocate(
        plan: &Plan,
        widths: Widths,
        limits: &Limits,
        target: &Target,
        allocate: &mut Allocate,
    ) -> Result<Option<Self>> {
        let (mut places, mut chosen, mut gated_width, mut result_width) = (0, 0, 0, 0);
        for stage in &plan.stages {
            let Stage::Mix(mixing) = stage else { continue };
            places = Lineup::new(limits.tokens, mixing.experts, target).places.max(places);
            chosen = mixing.experts.chosen.max(chosen);
            let part = |out| plan.program.width(out) / mixing.experts.chosen;
            match mixing.work {
                Work::Project { sink: Sink::Glu { out, .. }, .. } => gated_width = part(out).max(gated_width),
                Work::Project { sink: Sink::Rows { out, .. }, .. } => {
                    result_width = part(out).max(result_width)
                }
                _ => {}
            }
        }
        if places == 0 {
            return Ok(None);
        }
        // A tile may start at any run, and reads the scales of all its tokens.
        let room = places + Tile::MOST_TOKENS;
        let mut list = |bytes| allocate("the experts' tokens", bytes, Fill::Scratch);
        let sorted = args::Sorted {
            places: list(places * size_of::<i32>())?,
            choices: list(places * size_of::<i32>())?,
            tokens: list(places * size_of::<i32>())?,
            tiles: list(places / NARROWEST * args::EXPERT_TILE_BYTES)?,
            tile_count: list(size_of::<i32>())?,
        };
        let mut table = |count: usize, entry: fn(usize) -> usize| {
            constant(
                allocate,
                "the experts' tokens",
                &Vec::from_iter((0..count).map(|index| entry(index) as i32)),
            )
        };
        let single = args::Sorted {
            places: table(chosen, |choice| choice * NARROWEST)?,
            choices: table(chosen * NARROWEST, |place| place / NARROWEST)?,
            tokens: table(chosen * NARROWEST, |_| 0)?,
            ..args::Sorted::default()
        };
        Ok(Some(Self {
            sorted,
            single,
            projector: Projector::allocate(target, room, widths, allocate)?,
            gated: Packed::scaled(target, room, gated_width, allocate)?,
            results: allocate("activations", places * result_width * size_of::<f32>(), Fill::Scratch)?,
        }))
    }

    /// Where a step finds its line.
    pub fn sorted(&self, lineup: Lineup) -> args::Sorted {
        if lineup.needs_sort { self.sorted } else { self.single }
    }
}

pub fn check(Experts { count, .. }: Experts) -> Result<()> {
    let too_many =
        || Error::Unsupported(format!("there are {count} experts, and the GPU takes up to {MOST_EXPERTS}"));
    (count <= MOST_EXPERTS).then_some(()).ok_or_else(too_many)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::projection::Projector;
    use crate::target::H100;

    proptest! {
        #[test]
        fn any_routing_fits_the_room_of_a_longer_step_and_its_kernels(
            sizes in prop::collection::vec(prop_oneof![Just(0), Just(1), 0..300_usize], 1..40),
            more in 0..500_usize,
        ) {
            let (tokens, experts) = (sizes.iter().sum::<usize>().max(1), Experts { count: sizes.len(), chosen: 1 });
            let lineup = Lineup::new(tokens, experts, &H100);
            let places: usize = sizes.iter().map(|size| size.next_multiple_of(lineup.padding)).sum();
            let tiles: usize = sizes.iter().map(|size| size.div_ceil(lineup.tile.tokens)).sum();
            prop_assert!(places <= lineup.places && tiles <= lineup.tiles && lineup.tiles <= lineup.places / NARROWEST);
            prop_assert!(lineup.places <= Lineup::new(tokens + more, experts, &H100).places);
            let compiled = |count| Lineup::new(count, experts, &H100).tile == lineup.tile;
            prop_assert!(Projector::token_counts(tokens + more).any(compiled));
        }
    }
}
