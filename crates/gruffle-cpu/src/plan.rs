//! The order of a program's work, and where its values lie.

use std::collections::HashMap;
use std::ops::Range;

use gruffle_core::{Op, Program, Rows, Value};

pub struct Plan {
    /// The values that are computed together: one, or a run of matmuls that share their input. A gate and
    /// an up are followed by their gated unit.
    pub stages: Vec<Vec<Value>>,
    /// The slot of each value. A slot is taken again once its value has had its last reader.
    pub slot_of: Vec<usize>,
    /// The shape of each slot.
    pub slots: Vec<(Rows, usize)>,
}

impl Plan {
    pub fn new(program: &Program) -> Self {
        let ops: Vec<_> = program.ops().collect();
        let mut stages: Vec<Vec<Value>> = Vec::new();
        for &(value, _) in &ops {
            match stages.last_mut() {
                Some(stage) if joins(program, stage, value) => stage.push(value),
                _ => stages.push(vec![value]),
            }
        }
        let last_reader: HashMap<_, _> = ops
            .iter()
            .flat_map(|(reader, op)| op.inputs().into_iter().map(|input| (input, *reader)))
            .collect();

        let (mut slot_of, mut slots) = (Vec::new(), Vec::new());
        // For each slot, the last op that needs what it holds.
        let mut busy_until: Vec<Value> = Vec::new();
        for stage in &stages {
            for &value in stage {
                let shape = (program.rows(value), program.width(value));
                let free = (0..slots.len()).find(|&slot| slots[slot] == shape && busy_until[slot] < stage[0]);
                let slot = free.unwrap_or_else(|| {
                    slots.push(shape);
                    busy_until.push(value);
                    slots.len() - 1
                });
                busy_until[slot] = last_reader.get(&value).copied().unwrap_or(value);
                slot_of.push(slot);
            }
        }
        Self { stages, slot_of, slots }
    }

    /// The stages of a run of ops.
    pub fn stages_of(&self, ops: &Range<usize>) -> &[Vec<Value>] {
        let before = |op| self.stages.partition_point(|stage| stage[0].0 < op);
        &self.stages[before(ops.start)..before(ops.end)]
    }
}

fn joins(program: &Program, stage: &[Value], next: Value) -> bool {
    let last = stage[stage.len() - 1];
    match (program.op(last), program.op(next)) {
        (Op::Matmul { x: first, .. }, Op::Matmul { x: second, .. }) => first == second,
        (Op::ExpertMatmul { weight: first, .. }, Op::ExpertMatmul { weight: second, .. }) => {
            program.op(last).inputs() == program.op(next).inputs()
                && program.weight(first).shape == program.weight(second).shape
        }
        (Op::Matmul { .. } | Op::ExpertMatmul { .. }, Op::Glu { gate, up, .. }) => stage == [gate, up],
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use gruffle_core::{Activation, ProgramBuilder, Tensor, TensorType};

    use super::*;

    #[test]
    fn siblings_share_a_stage_and_layers_share_slots() {
        let weight = |rows, columns| {
            Tensor::new(format!("{rows}"), &[columns, rows], TensorType::F32, vec![0; 4 * rows * columns])
        };
        let mut b = ProgramBuilder::default();
        let mut x = b.embed(&weight(3, 4));
        for _ in 0..2 {
            let [gate, up] = [(); 2].map(|()| b.matmul(x, &weight(8, 4)));
            let gated = b.glu(gate, up, Activation::Silu);
            let update = b.matmul(gated, &weight(4, 8));
            x = b.add(x, update);
        }
        let logits = b.select_outputs(x);
        let plan = Plan::new(&b.finish(logits));
        assert_eq!(plan.stages.iter().map(Vec::len).collect::<Vec<_>>(), [1, 3, 1, 1, 3, 1, 1, 1]);
        assert_eq!(plan.slot_of, [0, 1, 2, 3, 4, 5, 1, 2, 3, 0, 4, 6]);
    }
}
