//! Where everything that a plan needs is on the device. All of it is allocated at load.

use std::collections::BTreeMap;
use std::collections::hash_map::{Entry, HashMap};
use std::f64::consts::TAU;

use gruffle_core::{
    Attention, Error, Limits, Op, PAGE_TOKENS, Program, Result, Rope, Rows, Tensor, WeightId, formats,
};

use crate::conveyor::{self, Load};
use crate::driver::Address;
use crate::experts;
use crate::kernel::args;
use crate::plan::{Mixing, Plan, Sink, Source, Stage, Work};
use crate::projection::{Packed, Projector, Widths};
use crate::recurrent::{Conv, Layer};
use crate::resources::{Allocate, Fill, constant};
use crate::runner::Boxes;
use crate::step;
use crate::target::Target;
use crate::tasks::{Grouping, SLICE, SPLIT_ROWS, sliced};
use crate::weights::{HEAD_PADDING, Matrix, Order, resident_format};

/// What the allocations for sequences are called.
pub const CACHE_PURPOSES: [&str; 2] = ["the KV cache", "recurrent state"];

pub struct Layout {
    pub target: Target,
    /// By stage.
    pub matrices: BTreeMap<usize, Matrix>,
    /// Those of the streamed matrices.
    pub loads: Vec<Load>,
    pub boxes: Boxes,
    /// Embedding tables, as the file has them.
    pub tables: HashMap<WeightId, Address>,
    /// The weights that no matmul reads, as f32.
    pub floats: HashMap<WeightId, Address>,
    pub ropes: Vec<args::Rope>,
    pub caches: Vec<Address>,
    /// All slots of each recurrent op.
    pub states: Vec<Address>,
    /// Scratch memory for the scans of prompts.
    pub chunks: Address,
    /// Those of the plan.
    pub buffers: Vec<Address>,
    pub projector: Projector,
    pub experts: Option<experts::Scratch>,
    pub gated: Packed,
    pub attended: Packed,
    pub queries: Address,
    pub groupings: Vec<Grouping>,
    pub attention_partials: Address,
    pub attention_arrivals: Address,
    pub step: Address,
    pub step_bytes: usize,
    /// The step's tokens, once those that the last step drew are looked up.
    pub ids: Address,
    pub drawn: Address,
}

impl Layout {
    pub fn new(plan: &Plan, limits: &Limits, target: &Target, allocate: &mut Allocate) -> Result<Self> {
        let program = &plan.program;
        program.caches().iter().try_for_each(check_attention)?;
        let (mut matrices, mut tables, mut floats) = (BTreeMap::new(), HashMap::new(), HashMap::new());
        let (mut widths, mut expert_widths, mut gated_width) = (Widths::default(), Widths::default(), 0);
        for (index, stage) in plan.stages.iter().enumerate() {
            let (widths, source) = match stage {
                Stage::Project { source, .. } => (&mut widths, source),
                Stage::Mix(Mixing { work: Work::Project { source, .. }, .. }) => (&mut expert_widths, source),
                _ => continue,
            };
            let fill = if plan.is_streamed(index) { Fill::Pinned } else { Fill::Later };
            let matrix = Matrix::allocate(&runs(program, stage, target), fill, allocate)?;
            widths.include(&matrix, matches!(source, Source::Packed(_)), target);
            matrices.insert(index, matrix);
            if let Stage::Project { sink: Sink::Glu { out, .. }, .. } = stage {
                gated_width = program.width(*out).max(gated_width);
            }
        }
        let (mut slot_bytes, mut chunk_bytes): (Vec<_>, _) =
            (program.states().iter().map(|size| size * size_of::<f32>()).collect(), 0);
        for (value, op) in program.ops() {
            for weight in float_weights(op) {
                if let Entry::Vacant(entry) = floats.entry(weight) {
                    let tensor = program.weight(weight);
                    entry.insert(constant(allocate, &format!("tensor {}", tensor.name), &widen(tensor)?)?);
                }
            }
            if let Some(Layer { shape, .. }) = Layer::of(program, op) {
                shape.check()?;
                // Only spans of several tokens are cut into chunks.
                chunk_bytes = shape
                    .scratch_bytes(limits.tokens, limits.sequences.min(limits.tokens / 2), target)
                    .max(chunk_bytes);
            }
            match op {
                Op::Embed { table } if !tables.contains_key(&table) => {
                    let tensor = program.weight(table);
                    resident_format(tensor)?;
                    tables.insert(
                        table,
                        allocate(&format!("tensor {}", tensor.name), tensor.data.len(), Fill::Later)?,
                    );
                }
                Op::Route { experts, .. } => experts::check(experts)?,
                Op::Conv { weight, state, .. } => {
                    slot_bytes[state.0] =
                        Conv::slot_bytes(program.weight(weight).columns(), program.width(value))?
                }
                _ => {}
            }
        }

        let mut groupings = Vec::new();
        for grouping in program.caches().iter().map(Grouping::of) {
            groupings.extend((!groupings.contains(&grouping)).then_some(grouping));
        }
        let most = |size: &dyn Fn(&Attention) -> usize| program.caches().iter().map(size).max().unwrap_or(0);
        let partials = |shape: &Attention| Grouping::of(shape).budget(target) * sliced(shape).kv_heads;
        let partial_bytes = most(&|shape| {
            partials(shape) * SPLIT_ROWS * padded_head(&sliced(shape)) / 4 * args::PARTIAL_BYTES
        });
        let query_bytes = most(&|shape| limits.tokens * shape.heads * padded_head(shape) * size_of::<u16>());
        let cache_bytes = |shape| {
            limits.pages_of(shape) * PAGE_TOKENS * shape.kv_heads * shape.types.bytes(padded_head(shape))
        };
        let buffer_bytes = |&(rows, width): &(Rows, usize)| {
            width * size_of::<f32>() * if rows == Rows::Tokens { limits.tokens } else { limits.outputs }
        };
        let step_bytes = step::capacity(limits, &groupings, target);
        let streamed = matrices.iter_mut().filter(|(index, _)| plan.is_streamed(**index));
        let [kv_cache, recurrent_state] = CACHE_PURPOSES;
        Ok(Self {
            target: *target,
            loads: conveyor::make_room(streamed.map(|(_, matrix)| matrix).collect(), allocate)?,
            boxes: Boxes::allocate(plan, limits, allocate)?,
            matrices,
            tables,
            floats,
            ropes: program.ropes().iter().map(|rope| rotations(rope, allocate)).collect::<Result<_>>()?,
            buffers: (plan
                .buffers
                .shapes
                .iter()
                .map(|shape| allocate("activations", buffer_bytes(shape), Fill::Scratch)))
            .collect::<Result<_>>()?,
            projector: Projector::allocate(target, limits.tokens, widths, allocate)?,
            experts: experts::Scratch::allocate(plan, expert_widths, limits, target, allocate)?,
            gated: Packed::scaled(target, limits.tokens, gated_width, allocate)?,
            attended: Packed::unscaled(
                target,
                limits.tokens,
                most(&|shape| shape.heads * shape.head_size),
                allocate,
            )?,
            queries: allocate("queries", query_bytes, Fill::Scratch)?,
            groupings,
            attention_partials: allocate("partial attention", partial_bytes, Fill::Scratch)?,
            attention_arrivals: allocate(
                "partial attention",
                most(&partials) * size_of::<[u32; 4]>(),
                Fill::Zeros,
            )?,
            step: allocate("the step", step_bytes, Fill::Scratch)?,
            step_bytes,
            ids: allocate("the step", limits.tokens * size_of::<u32>(), Fill::Scratch)?,
            drawn: allocate("the step", limits.sequences * size_of::<u32>(), Fill::Scratch)?,
            chunks: allocate("activations", chunk_bytes, Fill::Scratch)?,
            states: (slot_bytes
                .iter()
                .map(|bytes| allocate(recurrent_state, bytes * limits.slots, Fill::Scratch)))
            .collect::<Result<_>>()?,
            caches: (program
                .caches()
                .iter()
                .map(|shape| allocate(kv_cache, cache_bytes(shape), Fill::Zeros)))
            .collect::<Result<_>>()?,
        })
    }
}

/// The tensors that a stage multiplies by, in their resident order.
pub fn runs(program: &Program, stage: &Stage, target: &Target) -> Vec<Order> {
    match stage {
        Stage::Project { sink, .. } => orders(program, sink, target),
        Stage::Mix(Mixing { work: Work::Project { sink, .. }, experts, .. }) => {
            orders(program, sink, target).into_iter().map(|order| order.of_experts(experts.count)).collect()
        }
        _ => vec![],
    }
}

fn orders(program: &Program, sink: &Sink, target: &Target) -> Vec<Order> {
    let tensor = |weight| program.weight(weight).clone();
    match *sink {
        Sink::Rows { weight, .. } | Sink::Add { weight, .. } => vec![Order::Plain(tensor(weight))],
        Sink::Parts(parts) => {
            let tensors: Vec<_> = parts.weights(program).into_iter().map(tensor).collect();
            tensors.chunk_by(|a, b| a.kind == b.kind).map(|alike| Order::Joined(alike.into())).collect()
        }
        Sink::Glu { gate, up, .. } => {
            vec![Order::Gated { gate: tensor(gate), up: tensor(up), packed: Packed::is_operand(target) }]
        }
        Sink::Attention { weights: [q, k, v], rope, cache } => {
            let (rope, head_size) = (Some(&program.ropes()[rope.0]), program.caches()[cache.0].head_size);
            let heads = |(weight, rope)| Order::heads(program.weight(weight), head_size, rope);
            [(q, rope), (k, rope), (v, None)].map(heads).into()
        }
    }
}

pub fn padded_head(shape: &Attention) -> usize {
    shape.head_size.next_multiple_of(HEAD_PADDING)
}

fn check_attention(&Attention { head_size, scale, .. }: &Attention) -> Result<()> {
    if (head_size > SLICE && head_size != 2 * SLICE) || !head_size.is_multiple_of(2) {
        let why = format!(
            "the heads have {head_size} elements, and the GPU needs an even number up to {SLICE}, or {}",
            2 * SLICE
        );
        return Err(Error::Unsupported(why));
    }
    match scale > 0.0 {
        true => Ok(()),
        false => Err(Error::Unsupported(format!(
            "attention has a scale of {scale}, and the GPU needs a positive one"
        ))),
    }
}

fn float_weights(op: Op) -> Vec<WeightId> {
    match op {
        Op::RmsNorm { gain, .. } | Op::GroupNorm { gain, .. } => vec![gain],
        Op::ExpertScale { factors, .. } => vec![factors],
        Op::Bias { bias, .. } | Op::ExpertMatmul { bias: Some(bias), .. } => vec![bias],
        Op::Attention { sinks: Some(sinks), .. } => vec![sinks],
        Op::Route { weights, .. } => vec![weights.bias, weights.gain],
        Op::Conv { weight, bias, .. } => vec![weight, bias],
        Op::Scan { weights, .. } => vec![weights.a, weights.dt_bias, weights.d],
        Op::Delta { weights, .. } => vec![weights.a, weights.dt_bias],
        _ => vec![],
    }
}

fn widen(tensor: &Tensor) -> Result<Vec<f32>> {
    resident_format(tensor)?;
    let mut wide = vec![0.0; tensor.rows() * tensor.columns()];
    formats::dequantize(tensor.kind, &tensor.data, &mut wide);
    formats::check_finite(&wide).map(|()| wide).map_err(|_| Error::NonFiniteWeight(tensor.name.clone()))
}

/// See `kernels/rotation.cuh`.
fn rotations(rope: &Rope, allocate: &mut Allocate) -> Result<args::Rope> {
    let fixed_point = |radians: &f64| ((radians / TAU).rem_euclid(1.0) * 2_f64.powi(64)) as u64;
    let frequencies: Vec<u64> = rope.frequencies.iter().map(fixed_point).collect();
    Ok(args::Rope {
        frequencies: constant(allocate, "rotary frequencies", &frequencies)?,
        pairs: frequencies.len() as i32,
        magnitude: rope.magnitude,
    })
}

#[cfg(test)]
mod tests {
    use gruffle_core::TensorType::F32;
    use gruffle_core::split::Partition;
    use gruffle_core::{CacheTypes, ProgramBuilder, Scan, ScanInputs, ScanWeights};

    use super::*;
    use crate::target::H100;

    fn bytes(plan: &Plan, context: usize, slots: usize) -> usize {
        let (mut total, pages) = (0, context / PAGE_TOKENS);
        let limits = Limits {
            tokens: 64,
            sequences: 2,
            outputs: 2,
            context,
            pages,
            window_pages: 0,
            slots,
            adjustments: 0,
        };
        let mut count = |_: &str, bytes, _: Fill| {
            total += bytes;
            Ok(256)
        };
        Layout::new(plan, &limits, &H100, &mut count).unwrap();
        total
    }

    #[test]
    fn a_q8_0_cache_takes_17_bytes_for_every_32_of_f16_and_nothing_else_grows() {
        let mut b = ProgramBuilder::default();
        let x = b.embed(&Tensor::new("x", &[128, 1], F32, vec![0; 512]));
        let y = b.attention(x, x, x, Attention::new(2, 2, 64));
        let logits = b.select_outputs(y);
        let program = b.finish(logits);
        let [halves, codes] = [CacheTypes::F16, CacheTypes::Q8_0].map(|types| {
            let plan = Plan::new(&Partition::whole(&program.clone().with_cache_types(types).unwrap()), true);
            bytes(&plan, 10 * PAGE_TOKENS, 0)
        });
        assert_eq!(halves - codes, 10 * (32 - 17) * 1024);
    }

    #[test]
    fn the_memory_of_a_program_without_attention_does_not_depend_on_the_context() {
        let zeros = |columns, rows| {
            Tensor::new(format!("{columns} x {rows}"), &[columns, rows], F32, vec![0; 4 * columns * rows])
        };
        let (mut b, row) = (ProgramBuilder::default(), zeros(8, 1));
        let x = b.embed(&row);
        let x = b.conv(x, &zeros(4, 8), &row);
        let shape = Scan { heads: 8, head_size: 1, state_size: 8, groups: 1 };
        let y = b.scan(
            ScanInputs { x, dt: x, b: x, c: x },
            ScanWeights { a: &row, dt_bias: &row, d: &row },
            shape,
        );
        let logits = b.select_outputs(y);
        let plan = Plan::new(&Partition::whole(&b.finish(logits)), true);
        let bytes = |context, slots| bytes(&plan, context, slots);
        assert_eq!(bytes(1 << 20, 2), bytes(64, 2));
        assert_eq!(bytes(64, 3) - bytes(64, 2), (4 * 8 + 8 * 8) * size_of::<f32>());
    }
}
