//! Lowers the nodes of a mixture of experts.

use gruffle_core::{Op, Value, WeightId};

use super::context::Lowering;
use crate::heuristics::moe::MoeTiling;
use crate::kernel::moe::{Combine, ExpertOutputs, MoeKernel, Route, ScaleByExpert, Unsort};
use crate::launch::matmul::{MatmulInput, MatmulOutput};
use crate::launch::moe::{self, InputRows, MoeWorkspace, Routing};
use crate::plan::{Epilogue, MoeNode, MoeWork, Prologue};

/// Lowers routing, or the scaling of each expert's output.
pub fn unfused(lowering: &mut Lowering, op: Op, out: Value) {
    let program = &lowering.plan.program;
    let weights = &lowering.layout.weights;
    lowering.push(match op {
        Op::Route { logits, weights: own, scoring, experts } => {
            let arguments = Route {
                out: lowering.address(out),
                logits: lowering.address(logits),
                biases: weights.small(own.bias),
                scales: weights.small(own.gain),
                experts: experts.count as i32,
                top_k: experts.chosen as i32,
            };
            moe::route(scoring, arguments, lowering.rows(out), &lowering.layout.target)
        }
        Op::ExpertScale { x, route, factors } => {
            let top_k = program.width(route) / 2;
            lowering.output(out).launch(MoeKernel::ScaleByExpert, |rows| ScaleByExpert {
                rows,
                x: lowering.address(x),
                routes: lowering.address(route),
                factors: weights.small(factors),
                expert_width: (program.width(x) / top_k) as i32,
                top_k: top_k as i32,
            })
        }
        _ => unreachable!("{op:?} belongs to another family"),
    });
}

pub fn lower(lowering: &mut Lowering, index: usize, MoeNode { route, experts, work }: MoeNode) {
    let tokens = lowering.rows(route);
    if tokens == 0 {
        return;
    }
    let workspace = lowering.layout.moe.as_ref().expect("a plan with experts has a workspace for them");
    let tiling = MoeTiling::new(tokens, experts, &lowering.layout.target);
    let routing = Routing { routes: lowering.address(route), experts, tiling };
    match work {
        MoeWork::Sort => lowering.extend(workspace.sort(routing)),
        MoeWork::GroupedGemm { prologue, epilogue } => {
            grouped_gemm(lowering, workspace, routing, index, prologue, epilogue)
        }
        MoeWork::Unsort { bias, out } => {
            let output = lowering.output(out);
            let outputs =
                expert_outputs(lowering, workspace, routing, None, bias, output.width / experts.chosen);
            lowering.push(output.launch(MoeKernel::Unsort, |rows| Unsort { rows, outputs }));
        }
        MoeWork::Combine { unsorted, bias, residual, out } => {
            let output = lowering.output(out);
            let outputs = expert_outputs(lowering, workspace, routing, unsorted, bias, output.width);
            let residual = lowering.address(residual);
            let kernel = MoeKernel::Combine { top_k: experts.chosen };
            lowering.push(output.launch(kernel, |rows| Combine { rows, outputs, residual }));
        }
    }
}

fn grouped_gemm(
    lowering: &mut Lowering,
    workspace: &MoeWorkspace,
    routing: Routing,
    index: usize,
    prologue: Prologue,
    epilogue: Epilogue,
) {
    let program = &lowering.plan.program;
    let matrix = &lowering.layout.weights.matrices[&index];
    let (input, input_rows) = match prologue {
        Prologue::Rows { x, norm } if program.width(x) == matrix.columns => {
            (lowering.normed_rows(x, norm), InputRows::PerToken)
        }
        Prologue::Rows { x, norm } => (lowering.normed_rows(x, norm), InputRows::PerAssignment),
        Prologue::Fused(_) => (MatmulInput::Fused(workspace.glu_out), InputRows::Sorted),
    };
    let expert_width = |out| program.width(out) / routing.experts.chosen;
    let output = match epilogue {
        Epilogue::Glu { activation, out, .. } => MatmulOutput::glu(
            activation,
            matrix,
            &workspace.glu_out,
            expert_width(out),
            routing.tiling.padded_rows,
        ),
        Epilogue::Rows { out, .. } => MatmulOutput::rows(workspace.outputs, expert_width(out), false),
        _ => unreachable!("a grouped GEMM has no other epilogue"),
    };
    lowering.extend(workspace.grouped_gemm(routing, matrix, input, input_rows, output));
}

/// The experts' results: those of an `unsorted` value, or else the sorted rows of the last grouped GEMM.
fn expert_outputs(
    lowering: &Lowering,
    workspace: &MoeWorkspace,
    routing: Routing,
    unsorted: Option<Value>,
    bias: Option<WeightId>,
    width: usize,
) -> ExpertOutputs {
    let (outputs, sorted_rows) = match unsorted {
        Some(x) => (lowering.address(x), 0),
        None => (workspace.outputs, workspace.sorted(routing.tiling).sorted_rows),
    };
    ExpertOutputs {
        outputs,
        sorted_rows,
        biases: lowering.layout.weights.small(bias),
        routes: routing.routes,
        width: width as i32,
        top_k: routing.experts.chosen as i32,
    }
}
