//! What lowering any node needs: the addresses of values, and the list of launches so far.

use gruffle_core::Value;

use crate::driver::Address;
use crate::kernel::Launch;
use crate::kernel::moe::ExpertSlots;
use crate::launch::elementwise::ElementwiseOutput;
use crate::memory::Layout;
use crate::plan::FusionPlan;
use crate::step::StepShape;

/// A place in a long step at which the host reads a cached mixture's routes, and uploads experts for it.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    /// The index of the launch that posts the mixture's misses. The one before it gives the host the routes.
    pub launch: usize,
    pub mixture: usize,
    pub tokens: usize,
}

pub struct Lowering<'a> {
    pub plan: &'a FusionPlan,
    pub layout: &'a Layout,
    pub shape: &'a StepShape,
    /// The address of each of the plan's buffers, which two buffers may trade within a step.
    buffers: Vec<Address>,
    pub launches: Vec<Launch>,
    /// The route that a GEMV of this segment has waited for, which later kernels may read before their PDL wait.
    pub settled_route: Option<Value>,
    /// Where the launches so far stop for the host to upload experts.
    pub pauses: Vec<Pause>,
}

impl<'a> Lowering<'a> {
    pub fn new(plan: &'a FusionPlan, layout: &'a Layout, shape: &'a StepShape) -> Self {
        Self {
            plan,
            layout,
            shape,
            buffers: layout.buffers.clone(),
            launches: Vec::new(),
            settled_route: None,
            pauses: Vec::new(),
        }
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

    /// Whether a node with as many rows as this value runs as a GEMV, or feeds one.
    pub fn is_gemv(&self, node: usize, value: Value) -> bool {
        (1..=self.layout.gemv_limits[node]).contains(&self.rows(value))
    }

    /// The table by which a node finds its experts, if they are cached.
    pub fn slots(&self, node: usize) -> ExpertSlots {
        let cached = self.plan.cached_mixture(node).zip(self.layout.expert_cache.as_ref());
        cached.map(|(mixture, cache)| cache.workspace.slots(mixture)).unwrap_or_default()
    }

    pub fn push(&mut self, launch: Launch) {
        self.extend([launch]);
    }

    /// Adds launches, but for those that this step gives no work.
    pub fn extend(&mut self, launches: impl IntoIterator<Item = Launch>) {
        self.launches.extend(launches.into_iter().filter(|launch| launch.blocks > 0));
    }
}
