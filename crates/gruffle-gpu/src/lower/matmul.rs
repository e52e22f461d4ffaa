//! Lowers a matmul without experts, with its prologue and its epilogue.

use gruffle_core::{Op, Result};

use super::attention;
use super::context::Lowering;
use crate::heuristics::attention::padded_head;
use crate::kernel::attention::ToAttention;
use crate::kernel::matmul::ToRows;
use crate::launch::matmul::{MatmulInput, MatmulOutput};
use crate::plan::{Epilogue, Prologue};

pub fn lower(lowering: &mut Lowering, index: usize, prologue: Prologue, epilogue: Epilogue) -> Result<()> {
    let program = &lowering.plan.program;
    let layout = lowering.layout;
    let matrix = &layout.weights.matrices[&index];
    let (Prologue::Rows { x, .. } | Prologue::Fused(x)) = prologue;
    let tokens = lowering.rows(x);
    if tokens == 0 {
        return Ok(());
    }
    let input = match prologue {
        Prologue::Rows { norm, .. } => lowering.normed_rows(x, norm),
        Prologue::Fused(_) if matches!(program.op(x), Op::Glu { .. }) => MatmulInput::Fused(layout.glu_out),
        Prologue::Fused(_) => MatmulInput::Fused(layout.attention.fused_out),
    };
    let output = match epilogue {
        Epilogue::Rows { out, .. } => MatmulOutput::rows(lowering.address(out), program.width(out), false),
        Epilogue::Add { out, .. } => MatmulOutput::rows(lowering.address(out), program.width(out), true),
        Epilogue::Parts(parts) => {
            let rows = |out| ToRows { rows: lowering.address(out), width: program.width(out) as i64 };
            MatmulOutput::parts(&Vec::from_iter(parts.values().into_iter().map(rows)), matrix)
        }
        Epilogue::Glu { activation, out, .. } => {
            MatmulOutput::glu(activation, matrix, &layout.glu_out, program.width(out), tokens)
        }
        Epilogue::Attention { rope, cache, .. } => {
            let layer = attention::layer(lowering, cache);
            let arguments = ToAttention {
                qkv: layout.attention.qkv(&layer),
                rope: layout.weights.ropes[rope.0],
                key_start: matrix.section_starts[1] as i32,
                value_start: matrix.section_starts[2] as i32,
            };
            MatmulOutput::attention(padded_head(&layer.shape), arguments)
        }
    };
    lowering.extend(layout.matmul.matmul(matrix, input, output, tokens)?);
    Ok(())
}
