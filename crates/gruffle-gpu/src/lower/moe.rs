//! Lowers the nodes of a mixture of experts: to GEMVs for a few tokens, and to a sort and grouped GEMMs for more.

use gruffle_core::{Experts, Op, Value};

use super::context::Lowering;
use super::matmul::{gemm_input, row_input};
use crate::heuristics::moe::MoeTiling;
use crate::kernel::moe::{
    self as kernel, Combine, MoeKernel, PlainOutputs, ScaleByExpert, ToCombined, TopKRouter, Unsort,
};
use crate::launch::matmul::{Gemv, MatmulOutput, Selector};
use crate::launch::moe::{self, InputRows, MoeWorkspace, Routing};
use crate::plan::{self, Addends, Epilogue, MoeNode, Router};
use crate::target::twin::AnyTwin;
use crate::weights::ResidentMatrix;

/// Lowers routing, or the scaling of each expert's output.
pub fn unfused(lowering: &mut Lowering, op: Op, out: Value) {
    let program = &lowering.plan.program;
    match op {
        Op::Route { logits, weights, scoring, experts, groups } => {
            let router = top_k(lowering, Router { logits, weights, scoring, groups }, experts);
            lowering.push(moe::route(
                router,
                lowering.address(out),
                lowering.rows(out),
                &lowering.layout.target,
            ));
        }
        Op::ExpertScale { x, route, factors } => {
            let top_k = program.width(route) / 2;
            lowering.push(lowering.output(out).launch(MoeKernel::ScaleByExpert, |rows| ScaleByExpert {
                rows,
                x: lowering.address(x),
                routes: lowering.address(route),
                factors: lowering.layout.weights.small(factors),
                expert_width: (program.width(x) / top_k) as i32,
                top_k: top_k as i32,
            }));
        }
        _ => unreachable!("{op:?} belongs to another family"),
    }
}

/// Lowers a combination that is no matmul's epilogue.
pub fn unfused_combine(
    lowering: &mut Lowering,
    index: usize,
    [x, route]: [Value; 2],
    addends: Addends,
    out: Value,
) {
    let outputs = PlainOutputs { rows: lowering.address(x), width: lowering.plan.program.width(out) as i64 };
    combine(lowering, index, Box::new(outputs), false, route, addends, out);
}

pub fn gemv<'a>(lowering: &mut Lowering<'a>, index: usize, node: MoeNode) -> Gemv<'a> {
    let MoeNode { routing, experts, prologue, epilogue } = node;
    let matrix = &lowering.layout.weights.matrices[&index];
    let glu_out = &workspace(lowering, node).glu_out;
    let tokens = lowering.rows(prologue.value());
    let router = router(lowering, node);
    let shares_x = input_rows(lowering, node, matrix) == InputRows::PerToken;
    let slots = lowering.slots(index);
    let each_expert = match routing {
        plan::Routing::ByHead => Selector::Head(experts.count),
        _ => Selector::Expert { router, experts, slots, shares_x },
    };
    let (selector, output) = match epilogue {
        Epilogue::Glu { activation, .. } => {
            (each_expert, MatmulOutput::glu(activation, matrix, glu_out, tokens))
        }
        Epilogue::Rows { out, .. } => {
            (each_expert, MatmulOutput::rows(lowering.address(out), matrix.result_width(), false))
        }
        Epilogue::Combine { addends, out, .. } => (
            Selector::Combine {
                router,
                experts,
                slots,
                is_settled: lowering.settled_route == routing.route(),
            },
            MatmulOutput::combined(to_combined(lowering, addends, out)),
        ),
        _ => unreachable!("experts have no other epilogue"),
    };
    if let Selector::Expert { .. } = selector {
        lowering.settled_route = routing.route();
    }
    Gemv { matrix, selector, input: row_input(lowering, prologue, glu_out), output, tokens }
}

pub fn grouped_gemm(lowering: &mut Lowering, index: usize, node: MoeNode) {
    let MoeNode { experts, prologue, epilogue, .. } = node;
    let routes = lowering.address(node.routing.route());
    let matrix = &lowering.layout.weights.matrices[&index];
    let workspace = workspace(lowering, node);
    let tiling = MoeTiling::new(lowering.rows(prologue.value()), experts, &lowering.layout.target);
    let routing = Routing { routes, experts, slots: lowering.slots(index), tiling };
    if node.is_first() {
        lowering.push(workspace.sort(router(lowering, node), routing, &lowering.layout.target));
    }

    let input_rows = input_rows(lowering, node, matrix);
    let outputs = workspace.sorted_outputs(matrix.result_width());
    let input = gemm_input(lowering, prologue, &workspace.glu_out, tiling.padded_rows);
    let output = match epilogue {
        Epilogue::Glu { activation, .. } => {
            MatmulOutput::glu(activation, matrix, &workspace.glu_out, tiling.padded_rows)
        }
        _ => MatmulOutput::sorted(outputs),
    };
    lowering.extend(workspace.grouped_gemm(routing, matrix, input, input_rows, output));

    match epilogue {
        Epilogue::Rows { out, .. } => {
            lowering.push(lowering.output(out).launch(MoeKernel::Unsort, |rows| Unsort {
                rows,
                outputs,
                expert_width: matrix.result_width() as i32,
                top_k: experts.chosen as i32,
            }));
        }
        Epilogue::Combine { addends, out, .. } => combine(
            lowering,
            index,
            Box::new(outputs),
            true,
            node.routing.route().expect("a route has the weights"),
            addends,
            out,
        ),
        _ => {}
    }
}

fn input_rows(lowering: &Lowering, node: MoeNode, matrix: &ResidentMatrix) -> InputRows {
    if !node.is_first() {
        InputRows::Sorted
    } else if lowering.plan.program.width(node.prologue.value()) == matrix.columns {
        InputRows::PerToken
    } else {
        InputRows::PerAssignment
    }
}

fn workspace<'a>(lowering: &Lowering<'a>, node: MoeNode) -> &'a MoeWorkspace {
    let workspace =
        if node.routing == plan::Routing::ByHead { &lowering.layout.heads } else { &lowering.layout.moe };
    workspace.as_ref().expect("a plan with such a node has a workspace for it")
}

fn top_k(
    lowering: &Lowering,
    Router { logits, weights, scoring, groups }: Router,
    experts: Experts,
) -> kernel::Router {
    let small = |weight| lowering.layout.weights.small(weight);
    let arguments = TopKRouter {
        logits: lowering.address(logits),
        biases: small(weights.bias),
        scales: small(weights.gain),
    };
    kernel::Router::TopK { scoring, experts, groups, arguments }
}

pub fn router(lowering: &Lowering, MoeNode { routing, experts, .. }: MoeNode) -> kernel::Router {
    match routing {
        plan::Routing::Own(_, router) => top_k(lowering, router, experts),
        plan::Routing::Stored(route) => {
            kernel::Router::Stored { top_k: experts.chosen, routes: lowering.address(route) }
        }
        plan::Routing::ByHead => kernel::Router::ByHead { heads: experts.count },
    }
}

fn combine(
    lowering: &mut Lowering,
    index: usize,
    outputs: AnyTwin,
    is_sorted: bool,
    route: Value,
    addends: Addends,
    out: Value,
) {
    let kernel = MoeKernel::Combine { top_k: lowering.plan.program.width(route) / 2, is_sorted };
    let arguments = Combine {
        out: to_combined(lowering, addends, out),
        outputs,
        routes: lowering.address(route),
        slots: lowering.slots(index),
    };
    lowering.push(lowering.output(out).launch(kernel, |_| arguments));
}

fn to_combined(lowering: &Lowering, Addends { residual, shared, gate }: Addends, out: Value) -> ToCombined {
    let addends = kernel::Addends {
        residual: lowering.address(residual),
        shared: lowering.address(shared),
        gate_logits: lowering.address(gate.map(|(logits, _)| logits)),
        gate_scale: lowering.layout.weights.small(gate.map(|(_, scale)| scale)),
    };
    ToCombined { rows: lowering.address(out), width: lowering.plan.program.width(out) as i64, addends }
}
