//! Recognises a whole mixture of experts among a program's ops.

use super::ids::{Value, WeightId};
use super::listing::Program;
use super::op::Op;
use super::shapes::{Activation, Experts};

/// A mixture of the usual form: each chosen expert applies a GLU to one or two projections of `x`, and projects that
/// down again. The results are summed by their routing weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Mixture {
    /// The input, which all of a token's experts read.
    pub x: Value,
    /// Each token's experts and their weights.
    pub route: Value,
    /// The sum, which is as wide as `x`.
    pub out: Value,
    /// How many experts there are, and how many a token has.
    pub experts: Experts,
    /// The projections of `x`. With two, they are the gate and the up.
    pub projections: Vec<ExpertLinear>,
    /// The columns at which the gate starts in the first projection, and the up in the last.
    pub glu_starts: [usize; 2],
    /// The GLU's activation.
    pub activation: Activation,
    /// The projection of the GLU's result.
    pub down: ExpertLinear,
}

/// One matrix of each expert, with its bias and then its scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertLinear {
    /// The experts' matrices, one after another.
    pub weight: WeightId,
    /// The experts' biases, one after another.
    pub bias: Option<WeightId>,
    /// A factor for each expert.
    pub scales: Option<WeightId>,
}

impl Mixture {
    /// The mixture whose sum is this value, if it has the usual form and no other op before it uses its route.
    pub fn ending_in(program: &Program, out: Value) -> Option<Self> {
        let Op::Combine { x: parts, route } = program.op(out) else { return None };
        let linear = |value| {
            let (value, scales) = match program.op(value) {
                Op::ExpertScale { x, route: its, factors } if its == route => (x, Some(factors)),
                _ => (value, None),
            };
            let Op::ExpertMatmul { x, route: its, weight, bias, experts } = program.op(value) else {
                return None;
            };
            (its == route).then_some((x, experts, ExpertLinear { weight, bias, scales }))
        };
        let (gated, experts, down) = linear(parts)?;
        let hidden = program.weight(down.weight).columns();
        let Op::Glu { gate, up, activation } = program.op(gated) else { return None };
        let operand = |value| match program.op(value) {
            Op::Columns { x, runs } => (runs.length == hidden
                && runs.period * experts.chosen == program.width(x))
            .then_some((x, runs.start)),
            _ => (program.width(value) == experts.chosen * hidden).then_some((value, 0)),
        };
        let [(gate, gate_start), (up, up_start)] = [operand(gate)?, operand(up)?];
        let [(x, _, first), (other_x, _, last)] = [linear(gate)?, linear(up)?];
        let projections = if gate == up { vec![first] } else { vec![first, last] };

        let shape = |linear: ExpertLinear| &program.weight(linear.weight).shape;
        let widths = [program.width(out), program.weight(first.weight).columns()];
        let is_usual = x == other_x && shape(first) == shape(last) && widths == [program.width(x); 2];
        let glu_starts = [gate_start, up_start];
        let mixture = Self { x, route, out, experts, projections, glu_starts, activation, down };
        let own_ops: usize = mixture.linears().map(|it| 1 + usize::from(it.scales.is_some())).sum();
        let readers = (route.0..=out.0).filter(|&it| program.op(Value(it)).inputs().contains(&route));
        (is_usual && readers.count() == own_ops + 1).then_some(mixture)
    }

    /// All of an expert's matrices, in the order of their use.
    pub fn linears(&self) -> impl Iterator<Item = ExpertLinear> {
        self.projections.iter().copied().chain([self.down])
    }

    /// The bytes of all experts' matrices, as the file holds them.
    pub fn bytes(&self, program: &Program) -> usize {
        self.linears().map(|linear| program.weight(linear.weight).data.len()).sum()
    }

    /// The weights in one expert's matrices.
    pub fn expert_weights(&self, program: &Program) -> usize {
        let matrices = self.linears().map(|linear| program.weight(linear.weight));
        matrices.map(|it| it.rows() * it.columns()).sum::<usize>() / self.experts.count
    }
}
