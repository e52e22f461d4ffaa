//! The stages of a mixture of experts.

use gruffle_core::{Value, WeightId};

use super::Lowering;
use crate::driver::Address;
use crate::experts::{EXPERT_ROWS, Lineup, Scratch};
use crate::kernel::Kernel;
use crate::kernel::args::{self, pack};
use crate::plan::{Mixing, Sink, Source, Work};
use crate::projection::{Grouped, Input, Output};

impl Lowering<'_> {
    pub(super) fn mix(&mut self, index: usize, mixing @ Mixing { route, experts, work }: Mixing) {
        let (scratch, tokens) = (self.scratch(), self.rows(route));
        if tokens == 0 {
            return;
        }
        let lineup = Lineup::new(tokens, experts, &self.layout.target);
        match work {
            Work::Sort if !lineup.needs_sort => {}
            Work::Sort => {
                let Lineup { tile, choices, padding, places, .. } = lineup;
                let counts = [choices, experts.chosen, experts.count, tile.tokens, padding, places];
                // A small block can start beside the kernel before it.
                let threads = experts.count.max(choices / 8).next_power_of_two().clamp(128, 1024);
                self.push(
                    Kernel::SortChoices { threads },
                    1,
                    pack![scratch.sorted(lineup), self.at(route), counts.map(|count| count as i32)],
                );
            }
            Work::Project { source, sink } => self.project_experts(index, mixing, source, sink, lineup),
            Work::Unsort { bias, out } => {
                let width = self.plan.program.width(out) / experts.chosen;
                self.fill(Kernel::Unsort, out, pack![self.parts(mixing, lineup, None, bias, width)]);
            }
            Work::Combine { parts, bias, residual, out } => {
                let parts = self.parts(mixing, lineup, parts, bias, self.plan.program.width(out));
                let residual: Address = residual.map_or(0, |residual| self.at(residual));
                self.fill(Kernel::Combine { chosen: experts.chosen }, out, pack![parts, residual]);
            }
        }
    }

    fn scratch(&self) -> Scratch {
        self.layout.experts.expect("a plan with experts has memory for them")
    }

    fn project_experts(
        &mut self,
        index: usize,
        Mixing { route, experts, .. }: Mixing,
        source: Source,
        sink: Sink,
        lineup: Lineup,
    ) {
        let (program, scratch, matrix) = (&self.plan.program, self.scratch(), &self.layout.matrices[&index]);
        let sorted = scratch.sorted(lineup);
        let (input, origins) = match source {
            Source::Rows { x, norm } if program.width(x) == matrix.columns => {
                (self.input(x, norm), sorted.tokens)
            }
            Source::Rows { x, norm } => (self.input(x, norm), sorted.choices),
            Source::Packed(_) => (Input::Packed(scratch.gated), 0),
        };
        let part = |out| program.width(out) / experts.chosen;
        let output = match sink {
            Sink::Glu { activation, out, .. } => {
                Output::glu(activation, matrix, &scratch.gated, part(out), lineup.places)
            }
            Sink::Rows { out, .. } => Output::rows(scratch.results, part(out), false),
            _ => unreachable!("the experts of {route:?} have no such sink"),
        };
        let schedule = args::ExpertSchedule {
            tiles: sorted.tiles,
            tile_count: sorted.tile_count,
            only_route: if lineup.needs_sort { 0 } else { self.at(route) },
            chosen: experts.chosen as i64,
            row_tiles: (matrix.rows / experts.count / EXPERT_ROWS) as i32,
            chunks: matrix.args.chunks,
        };
        self.extend(scratch.projector.grouped(matrix, input, output, Grouped { lineup, origins, schedule }));
    }

    fn parts(
        &self,
        mixing: Mixing,
        lineup: Lineup,
        by_choice: Option<Value>,
        bias: Option<WeightId>,
        width: usize,
    ) -> args::ExpertParts {
        let scratch = self.scratch();
        let (parts, places) =
            by_choice.map_or((scratch.results, scratch.sorted(lineup).places), |x| (self.at(x), 0));
        args::ExpertParts {
            parts,
            places,
            biases: self.floats(bias),
            routes: self.at(mixing.route),
            width: width as i32,
            chosen: mixing.experts.chosen as i32,
        }
    }
}
