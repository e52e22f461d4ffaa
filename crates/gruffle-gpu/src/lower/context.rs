//! What lowering any node needs: the addresses of values, and the list of launches so far.

use gruffle_core::Value;

use crate::driver::Address;
use crate::kernel::Launch;
use crate::launch::elementwise::ElementwiseOutput;
use crate::launch::matmul::MatmulInput;
use crate::memory::Layout;
use crate::plan::{FusionPlan, Norm};
use crate::step::StepShape;

pub struct Lowering<'a> {
    pub plan: &'a FusionPlan,
    pub layout: &'a Layout,
    pub shape: &'a StepShape,
    /// The address of each of the plan's buffers, which two buffers may trade within a step.
    buffers: Vec<Address>,
    pub launches: Vec<Launch>,
}

impl<'a> Lowering<'a> {
    pub fn new(plan: &'a FusionPlan, layout: &'a Layout, shape: &'a StepShape) -> Self {
        Self { plan, layout, shape, buffers: layout.buffers.clone(), launches: Vec::new() }
    }

    /// The address of a value's rows of f32, or null for none.
    pub fn address(&self, value: impl Into<Option<Value>>) -> Address {
        value.into().map_or(0, |value| self.buffers[self.plan.buffers.of(value)])
    }

    /// Makes the rows of one value those of another, with no copy.
    pub fn swap_buffers(&mut self, a: Value, b: Value) {
        self.buffers.swap(self.plan.buffers.of(a), self.plan.buffers.of(b));
    }

    /// The address of an offset into the step's description.
    pub fn in_step(&self, offset: usize) -> Address {
        self.layout.step.description + offset as Address
    }

    /// The rows that a value has in this step.
    pub fn rows(&self, value: Value) -> usize {
        self.shape.rows.of(self.plan.program.rows(value))
    }

    pub fn output(&self, value: Value) -> ElementwiseOutput {
        ElementwiseOutput {
            address: self.address(value),
            rows: self.rows(value),
            width: self.plan.program.width(value),
        }
    }

    pub fn normed_rows(&self, x: Value, norm: Option<Norm>) -> MatmulInput {
        MatmulInput::Rows {
            rows: self.address(x),
            norm_weights: self.layout.weights.small(norm.map(|norm| norm.weight)),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }

    pub fn push(&mut self, launch: Launch) {
        self.extend([launch]);
    }

    /// Adds launches, but for those that this step gives no work.
    pub fn extend(&mut self, launches: impl IntoIterator<Item = Launch>) {
        self.launches.extend(launches.into_iter().filter(|launch| launch.blocks > 0));
    }
}
