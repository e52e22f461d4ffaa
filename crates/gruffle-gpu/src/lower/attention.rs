//! The stages of attention.

use std::f32::consts::LOG2_E;

use gruffle_core::{CacheId, Op, Pairing, Value};

use super::Lowering;
use crate::driver::Address;
use crate::kernel::args::{self, List, pack};
use crate::kernel::{Cache, Kernel};
use crate::plan::HeadSource;
use crate::tasks::{Grouping, sliced};

impl Lowering<'_> {
    fn grouping_index(&self, cache: CacheId) -> usize {
        let grouping = Grouping::of(&self.plan.program.caches()[cache.0]);
        self.layout
            .groupings
            .iter()
            .position(|known| *known == grouping)
            .expect("the layout has all groupings")
    }

    pub(super) fn heads(&self, cache: CacheId) -> args::Heads {
        let shape = sliced(&self.plan.program.caches()[cache.0]);
        args::Heads {
            step: self.layout.step,
            places: self.in_step(self.shape.places(self.grouping_index(cache))),
            queries: self.layout.queries,
            cache: self.layout.caches[cache.0],
            heads: shape.heads as i32,
            kv_heads: shape.kv_heads as i32,
        }
    }

    pub(super) fn store(&mut self, queries: HeadSource, cached: Option<[HeadSource; 2]>, cache: CacheId) {
        let (program, layout, tokens) = (&self.plan.program, self.layout, self.shape.tokens);
        let source = |HeadSource { x, bias, norm, rope }| args::HeadSource {
            x: self.at(x),
            biases: self.floats(bias),
            gains: self.floats(norm.map(|norm| norm.gain)),
            rope: rope.map(|rope| layout.ropes[rope.0]).unwrap_or_default(),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            halves: rope.is_some_and(|rope| program.ropes()[rope.0].pairing == Pairing::Halves).into(),
        };
        let shape = program.caches()[cache.0];
        let all_heads = shape.heads + if cached.is_some() { 2 * shape.kv_heads } else { 0 };
        let cached = cached.map(|both| both.map(source)).unwrap_or_default();
        let arguments = pack![self.heads(cache), source(queries), cached, [all_heads as i32, tokens as i32]];
        let kernel = Kernel::StoreHeads(Cache::of(&shape));
        let warps = kernel.geometry(&layout.target).threads / layout.target.lanes;
        self.push(kernel, (tokens * all_heads).div_ceil(warps), arguments);
    }

    pub(super) fn attend(&mut self, cache: CacheId, out: Value, packed: bool) {
        let (layout, shape) = (self.layout, self.plan.program.caches()[cache.0]);
        let (grouping, index) = (Grouping::of(&shape), self.grouping_index(cache));
        let (operand, rows_out) = match packed {
            true => layout.attended.destination(self.shape.tokens),
            false => (args::Operand::default(), self.at(out)),
        };
        let sinks = if let Op::Attention { sinks, .. } = self.plan.program.op(out) { sinks } else { None };
        let prompt = args::Attention {
            heads: self.heads(cache),
            tasks: self.in_step(self.shape.tasks(index)),
            operand,
            rows_out,
            sinks: self.floats(sinks),
            scale: shape.scale * LOG2_E * shape.types.hadamard_size(shape.head_size) as f32,
            group: grouping.group as i32,
            window: grouping.window as i32,
            slices: (grouping.kv_heads / shape.kv_heads) as i32,
        };
        let split = args::Attention { tasks: prompt.tasks + size_of::<List>() as Address, ..prompt };
        let (prompt_tasks, has_split) = self.shape.attention[index];
        let [prompt_kernel, split_kernel] = Kernel::attention(Cache::of(&shape), &layout.target);
        self.push(prompt_kernel, prompt_tasks * grouping.kv_heads, pack![prompt]);
        if has_split {
            let arguments = pack![split, layout.attention_partials, layout.attention_arrivals];
            self.push(split_kernel, layout.target.multiprocessors, arguments);
        }
    }
}
