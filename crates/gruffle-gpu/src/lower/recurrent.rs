//! Lowers convolutions, scans and the group norm.

use gruffle_core::{Activation, Op, Value};

use super::context::Lowering;
use crate::heuristics::recurrent::ScanShape;
use crate::kernel::recurrent::{ConvFilters, GroupNorm, Recurrence};
use crate::launch::recurrent::{self, Convolution, Spans};
use crate::plan::{FusedScan, Norm};

/// Lowers a convolution that no scan has absorbed.
pub fn conv(step: &mut Lowering, out: Value) {
    let convolution = convolution(step, out);
    step.extend([decode_spans(step), prefill_spans(step)].map(|spans| convolution.launch(&spans)));
}

/// Decode is one kernel. In a prefill the convolutions run by themselves, before the scan.
pub fn scan(step: &mut Lowering, FusedScan { scan, unconvolved, gate, out }: FusedScan) {
    let layout = step.layout;
    let [keys, queries, x] = scan.vectors.map(|value| step.address(value));
    let recurrence = Recurrence {
        x,
        keys,
        queries,
        dt: step.address(scan.dt),
        beta: step.address(scan.beta),
        gates: step.address(gate),
        out: step.address(out),
        rates: layout.weights.small(scan.rates),
        dt_biases: layout.weights.small(scan.dt_biases),
        skips: layout.weights.small(scan.skips),
        states: layout.states[scan.state.0],
    };
    let shape = ScanShape { gated: gate.is_some(), ..scan.shape };
    let convolutions = unconvolved.map(|_| scan.vectors.map(|value| convolution(step, value)));
    step.push(recurrent::decode_scan(shape, recurrence, convolutions.as_ref(), &decode_spans(step)));

    let spans = prefill_spans(step);
    step.extend(convolutions.iter().flatten().map(|convolution| convolution.launch(&spans)));
    step.extend(recurrent::prefill_scan(shape, recurrence, layout.scan_chunks, &spans, &layout.target));
}

pub fn group_norm(
    step: &mut Lowering,
    x: Value,
    Norm { weight, epsilon }: Norm,
    gate: Option<Value>,
    out: Value,
) {
    let tensor = step.plan.program.weight(weight);
    let arguments = GroupNorm {
        out: step.address(out),
        x: step.address(x),
        gates: step.address(gate),
        weights: step.layout.weights.small(weight),
        all_groups: (step.rows(out) * tensor.rows()) as i64,
        row_groups: tensor.rows() as i32,
        epsilon,
    };
    step.push(recurrent::group_norm(tensor.columns(), arguments, &step.layout.target));
}

fn decode_spans(step: &Lowering) -> Spans {
    let shape = step.shape;
    Spans::listed(step.in_step(shape.decode_spans()), shape.spans.decode, 1, shape.rows.tokens)
}

fn prefill_spans(step: &Lowering) -> Spans {
    let shape = step.shape;
    Spans::listed(
        step.in_step(shape.prefill_spans()),
        shape.spans.prefill,
        shape.spans.longest,
        shape.rows.tokens,
    )
}

fn convolution(step: &Lowering, out: Value) -> Convolution {
    let program = &step.plan.program;
    let Op::Conv { x, weight, bias, silu, state } = program.op(out) else {
        unreachable!("the plan found a convolution")
    };
    Convolution {
        taps: program.weight(weight).columns(),
        width: program.width(out),
        activation: if silu { Activation::Silu } else { Activation::Identity },
        filters: ConvFilters {
            weights: step.layout.weights.small(weight),
            biases: step.layout.weights.small(bias),
            states: step.layout.states[state.0],
        },
        x: step.address(x),
        out: step.address(out),
    }
}
