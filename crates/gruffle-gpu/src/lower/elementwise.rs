//! Lowers the ops that treat each row alone, where nothing has absorbed them.

use gruffle_core::{Op, Value};

use super::context::Lowering;
use crate::driver::Address;
use crate::kernel::Launch;
use crate::kernel::elementwise::{
    ApplyRope, Bias, Binary, Columns, ElementwiseKernel, Embed, RmsNorm, Scale, SelectRows, SoftCap,
};

pub fn lower(lowering: &mut Lowering, index: usize, op: Op, out: Value) {
    // If every row is an output, the two buffers need only trade names. Either has room for this step.
    if let Op::SelectOutputs { x } = op
        && lowering.rows(out) == lowering.shape.rows.tokens
        && lowering.plan.buffers.dies_at(x, index)
    {
        return lowering.swap_buffers(x, out);
    }
    lowering.push(launch(lowering, op, out));
}

fn launch(lowering: &Lowering, op: Op, out: Value) -> Launch {
    let program = &lowering.plan.program;
    let weights = &lowering.layout.weights;
    let output = lowering.output(out);
    let binary = |kernel, a, b| {
        output.launch(kernel, |rows| Binary { rows, a: lowering.address(a), b: lowering.address(b) })
    };
    match op {
        Op::Embed { table } => {
            output.launch(ElementwiseKernel::Embed(program.weight(table).kind), |rows| Embed {
                rows,
                table: weights.tables[&table],
                tokens: lowering.in_step(lowering.shape.ids()),
                sampled: lowering.layout.step.sampled,
                ids: lowering.layout.step.ids,
            })
        }
        Op::SelectOutputs { x } => output.launch(ElementwiseKernel::SelectRows, |rows| SelectRows {
            rows,
            x: lowering.address(x),
            indices: lowering.in_step(lowering.shape.output_rows()),
        }),
        Op::Columns { x, runs } => output.launch(ElementwiseKernel::Columns, |rows| Columns {
            rows,
            x: lowering.address(x) + (runs.start * size_of::<f32>()) as Address,
            length: runs.length as i32,
            period: runs.period as i32,
        }),
        Op::Add { a, b } => binary(ElementwiseKernel::Add, a, b),
        Op::Glu { gate, up, activation } => binary(ElementwiseKernel::Glu(activation), gate, up),
        Op::Bias { x, bias } => {
            output.unary(ElementwiseKernel::Bias, lowering.address(x), Bias { biases: weights.small(bias) })
        }
        Op::Scale { x, factor } => {
            output.unary(ElementwiseKernel::Scale, lowering.address(x), Scale { factor })
        }
        Op::SoftCap { x, cap } => {
            output.unary(ElementwiseKernel::SoftCap, lowering.address(x), SoftCap { cap })
        }
        Op::Rope { x, rope } => {
            let shape = &program.ropes()[rope.0];
            output.launch(ElementwiseKernel::ApplyRope(shape.pairing), |rows| ApplyRope {
                rows,
                x: lowering.address(x),
                locations: lowering.in_step(lowering.shape.locations(0)),
                rope: weights.ropes[rope.0],
                head_size: shape.head_size as i64,
            })
        }
        Op::RmsNorm { x, gain, epsilon } => {
            let arguments = RmsNorm {
                out: output.address,
                x: lowering.address(x),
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
        | Op::Input
        | Op::StoreKv { .. }
        | Op::Elsewhere => unreachable!("{op:?} belongs to another family"),
    }
}
