//! Lowers the ops that treat each row alone, where nothing has absorbed them.

use gruffle_core::{Op, Value};

use super::context::Lowering;
use crate::driver::Address;
use crate::kernel::Launch;
use crate::kernel::elementwise::{
    ApplyRope, Bias, Binary, Columns, ElementwiseKernel, Embed, RmsNorm, Scale, SelectRows, SoftCap,
};

pub fn lower(step: &mut Lowering, index: usize, op: Op, out: Value) {
    // If every row is an output, the two buffers need only trade names. Either has room for this step.
    if let Op::SelectOutputs { x } = op
        && step.rows(out) == step.shape.rows.tokens
        && step.plan.buffers.dies_at(x, index)
    {
        return step.swap_buffers(x, out);
    }
    step.push(launch(step, op, out));
}

fn launch(step: &Lowering, op: Op, out: Value) -> Launch {
    let program = &step.plan.program;
    let weights = &step.layout.weights;
    let output = step.output(out);
    let binary =
        |kernel, a, b| output.launch(kernel, |rows| Binary { rows, a: step.address(a), b: step.address(b) });
    match op {
        Op::Embed { table } => {
            output.launch(ElementwiseKernel::Embed(program.weight(table).kind), |rows| Embed {
                rows,
                table: weights.tables[&table],
                tokens: step.in_step(step.shape.ids()),
                sampled: step.layout.step.sampled,
                ids: step.layout.step.ids,
            })
        }
        Op::SelectOutputs { x } => output.launch(ElementwiseKernel::SelectRows, |rows| SelectRows {
            rows,
            x: step.address(x),
            indices: step.in_step(step.shape.output_rows()),
        }),
        Op::Columns { x, runs } => output.launch(ElementwiseKernel::Columns, |rows| Columns {
            rows,
            x: step.address(x) + (runs.start * size_of::<f32>()) as Address,
            length: runs.length as i32,
            period: runs.period as i32,
        }),
        Op::Add { a, b } => binary(ElementwiseKernel::Add, a, b),
        Op::Glu { gate, up, activation } => binary(ElementwiseKernel::Glu(activation), gate, up),
        Op::Bias { x, bias } => {
            output.unary(ElementwiseKernel::Bias, step.address(x), Bias { biases: weights.small(bias) })
        }
        Op::Scale { x, factor } => output.unary(ElementwiseKernel::Scale, step.address(x), Scale { factor }),
        Op::SoftCap { x, cap } => output.unary(ElementwiseKernel::SoftCap, step.address(x), SoftCap { cap }),
        Op::Rope { x, rope } => {
            let shape = &program.ropes()[rope.0];
            output.launch(ElementwiseKernel::ApplyRope(shape.pairing), |rows| ApplyRope {
                rows,
                x: step.address(x),
                locations: step.in_step(step.shape.locations(0)),
                rope: weights.ropes[rope.0],
                head_size: shape.head_size as i64,
            })
        }
        Op::RmsNorm { x, gain, epsilon } => {
            let arguments = RmsNorm {
                out: output.address,
                x: step.address(x),
                weights: weights.small(gain),
                width: output.width as i32,
                epsilon,
            };
            Launch::new(ElementwiseKernel::RmsNorm, output.rows, arguments)
        }
        Op::Matmul { .. }
        | Op::Attention { .. }
        | Op::SharedAttention { .. }
        | Op::GroupNorm { .. }
        | Op::Conv { .. }
        | Op::Scan { .. }
        | Op::Delta { .. }
        | Op::Route { .. }
        | Op::ExpertMatmul { .. }
        | Op::ExpertScale { .. }
        | Op::Combine { .. }
        | Op::Elsewhere => unreachable!("{op:?} belongs to another family"),
    }
}
