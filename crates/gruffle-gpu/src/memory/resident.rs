//! Room for a plan's weights.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::f64::consts::TAU;
use std::sync::Arc;

use gruffle_core::{Op, Program, Result, Value, WeightId};

use crate::driver::{Address, Allocator, Fill, Memory, Purpose};
use crate::kernel::step::Rope;
use crate::plan::{Epilogue, FusionPlan, Linear, Node, Scale};
use crate::target::Target;
use crate::weights::{
    Member, ResidentMatrix, RowOrder, Section, Upload, Uploader, as_floats, resident_format,
};

/// Streamed matrices are double-buffered on the device: one is read while the next arrives.
pub const STREAMING_BUFFERS: usize = 2;

/// The copy that brings a streamed matrix from pinned memory onto the device.
#[derive(Clone, Copy, Debug)]
pub struct StreamedMatrix {
    pub from: Address,
    pub to: Address,
    pub bytes: usize,
}

/// Where each of a plan's weights is.
pub struct ResidentWeights {
    /// The matrix of each node that has one, by the node's index. A head shares the model's where it can.
    pub matrices: BTreeMap<usize, Arc<ResidentMatrix>>,
    /// The matrices that live in host memory, in the order of their use.
    pub streamed: Vec<StreamedMatrix>,
    /// Embedding tables, as the file has them.
    pub tables: HashMap<WeightId, Address>,
    /// Where the tables are. Beside a cache of experts they are read across the bus, and leave their room to it.
    table_memory: Memory,
    /// Norms' weights, biases and the other small tensors, as f32.
    small: HashMap<WeightId, Address>,
    /// The table of each of the program's RoPEs.
    pub ropes: Vec<Rope>,
}

impl ResidentWeights {
    /// Small weights are filled in at once. The others wait for the [`Self::uploader`].
    pub fn allocate(plan: &FusionPlan, target: &Target, allocator: &mut dyn Allocator) -> Result<Self> {
        let program = &plan.program;
        let mut matrices = BTreeMap::new();
        let originals = shared_with_head(plan);
        for (index, node) in plan.nodes.iter().enumerate().filter(|(index, _)| !originals.contains_key(index))
        {
            let Some(sections) = sections(program, node, target)? else { continue };
            let is_on_host = plan.is_streamed(index) || plan.cached_mixture(index).is_some();
            let memory = if is_on_host { Memory::Pinned } else { Memory::Device };
            matrices.insert(index, ResidentMatrix::allocate(sections, memory, allocator)?);
        }
        let streamed = matrices.iter_mut().filter(|(index, _)| plan.is_streamed(**index));
        let streamed = allocate_streaming(streamed.map(|(_, matrix)| matrix).collect(), allocator)?;
        let mut matrices = BTreeMap::from_iter(matrices.into_iter().map(|(index, it)| (index, Arc::new(it))));
        for (index, original) in originals {
            matrices.insert(index, Arc::clone(&matrices[&original]));
        }

        let mut tables = HashMap::new();
        let table_memory = if plan.cached.is_empty() { Memory::Device } else { Memory::Pinned };
        let mut small = HashMap::new();
        // A bias that has no node of its own is part of a matrix.
        let is_in_matrix = |out: Value, op: Op| match op {
            Op::Bias { .. } => !plan.nodes.contains(&Node::Unfused { op, out }),
            _ => matches!(op, Op::ExpertMatmul { .. }),
        };
        for (_, op) in program.ops().filter(|&(out, op)| !is_in_matrix(out, op)) {
            for weight in op.weights().small {
                if !small.contains_key(&weight) {
                    let tensor = program.weight(weight);
                    small.extend([(
                        weight,
                        allocator.copy_of(Purpose::Weights(&tensor.name), &as_floats(tensor)?)?,
                    )]);
                }
            }
            if let Op::Embed { table } = op
                && !tables.contains_key(&table)
            {
                let tensor = program.weight(table);
                resident_format(tensor)?;
                let purpose = Purpose::weights_in(table_memory, &tensor.name);
                tables.insert(table, allocator.allocate(purpose, tensor.data.len(), Fill::Uninitialised)?);
            }
        }
        let ropes = program.ropes().iter().map(|rope| rope_table(rope, allocator)).collect::<Result<_>>()?;
        Ok(Self { matrices, streamed, tables, table_memory, small, ropes })
    }

    /// The address of a small weight, or null for none.
    pub fn small(&self, weight: impl Into<Option<WeightId>>) -> Address {
        weight.into().map_or(0, |weight| self.small[&weight])
    }

    /// What uploads the tables and matrices. They go roughly in the file's order, which a cold disk reads best.
    pub fn uploader<'a>(&'a self, program: &'a Program) -> Result<Uploader<'a>> {
        let tables = self
            .tables
            .iter()
            .map(|(&table, &address)| Upload::Raw(program.weight(table), self.table_memory, address));
        let mut seen = HashSet::new();
        let distinct = self.matrices.values().filter(|matrix| seen.insert(Arc::as_ptr(matrix)));
        Uploader::new(tables.chain(distinct.map(|matrix| Upload::Matrix(matrix))))
    }
}

/// For each of a head's nodes that has the same matrix as one of the model's, such as the output matrix, that node.
fn shared_with_head(plan: &FusionPlan) -> BTreeMap<usize, usize> {
    let linear = |index: usize| match plan.nodes[index] {
        Node::Matmul { epilogue: Epilogue::Rows { linear, .. } | Epilogue::Add { linear, .. }, .. } => {
            Some(linear)
        }
        _ => None,
    };
    let head = plan.head.as_ref().map_or(0..0, |head| head.nodes.clone());
    let original = |index| {
        Some((index, (0..head.start).find(|&it| linear(it).is_some() && linear(it) == linear(index))?))
    };
    head.clone().filter_map(original).collect()
}

/// The tensors that a node multiplies by, in the row order that its epilogue needs.
fn sections(program: &Program, node: &Node, target: &Target) -> Result<Option<Vec<Section>>> {
    let Some((_, epilogue)) = node.matmul() else { return Ok(None) };
    let experts = if let Node::Moe(node) = node { Some(node.experts.count) } else { None };
    let section = |order, linears: &[Linear]| {
        let members = linears.iter().map(|&linear| member(program, linear)).collect::<Result<_>>()?;
        Ok(Section { members, order, experts })
    };
    let linears = epilogue.linears();
    let sections: Vec<Result<Section>> = match epilogue {
        Epilogue::Glu { .. } => {
            vec![section(RowOrder::Gated { f16_out: target.has.f16_activations }, &linears)]
        }
        Epilogue::Attention { linears: [q, k, v], rope, cache } => {
            let rope = rope.map(|rope| &program.ropes()[rope.0]);
            let head_size = program.caches()[cache.0].head_size;
            let heads = |(linear, rope)| section(RowOrder::heads(head_size, rope), &[linear]);
            [(q, rope), (k, rope), (v, None)].map(heads).into()
        }
        _ => {
            let format = |linear: &Linear| program.weight(linear.weight).kind;
            linears
                .chunk_by(|a, b| format(a) == format(b))
                .map(|alike| section(RowOrder::Joined, alike))
                .collect()
        }
    };
    sections.into_iter().collect::<Result<_>>().map(Some)
}

fn member(program: &Program, Linear { weight, scale, bias }: Linear) -> Result<Member> {
    let numbers = |weight| as_floats(program.weight(weight));
    let mut member = Member::from(program.weight(weight).clone());
    member.biases = bias.map(numbers).transpose()?.unwrap_or_default();
    match scale {
        Some(Scale::All(factor)) => member.scales = vec![factor],
        Some(Scale::ByExpert(factors)) => {
            member.scales = numbers(factors)?;
            member.biases =
                member.biases.iter().enumerate().map(|(row, bias)| bias * member.scale(row)).collect();
        }
        None => {}
    }
    Ok(member)
}

/// Allocates the device's buffers for streamed matrices, and points the matrices' kernels at them in turn.
fn allocate_streaming(
    mut matrices: Vec<&mut ResidentMatrix>,
    allocator: &mut dyn Allocator,
) -> Result<Vec<StreamedMatrix>> {
    for first in 0..STREAMING_BUFFERS.min(matrices.len()) {
        let largest = matrices.iter().skip(first).step_by(STREAMING_BUFFERS).map(|matrix| matrix.bytes).max();
        let buffer = allocator.scratch::<u8>(Purpose::Workspace("streamed weights"), largest.unwrap_or(0))?;
        for matrix in matrices.iter_mut().skip(first).step_by(STREAMING_BUFFERS) {
            matrix.args.slabs = buffer;
        }
    }
    let copy = |matrix: &mut ResidentMatrix| StreamedMatrix {
        from: matrix.storage,
        to: matrix.args.slabs,
        bytes: matrix.bytes,
    };
    Ok(matrices.into_iter().map(copy).collect())
}

/// Frequencies go to the device as fixed-point turns, followed by their axes: see `kernels/common/rope.cuh`.
fn rope_table(rope: &gruffle_core::Rope, allocator: &mut dyn Allocator) -> Result<Rope> {
    let fixed_point = |radians: &f64| ((radians / TAU).rem_euclid(1.0) * 2_f64.powi(64)) as u64;
    let long = rope.long.as_ref().map_or(&rope.frequencies, |long| &long.frequencies);
    let frequencies =
        rope.frequencies.iter().zip(long).flat_map(|both| <[_; 2]>::from(both).map(fixed_point));
    let table = Vec::from_iter(frequencies.chain((0..long.len()).map(|pair| rope.axis(pair) as u64)));
    Ok(Rope {
        frequencies: allocator.copy_of(Purpose::Workspace("RoPE's frequencies"), &table)?,
        pairs: long.len() as i32,
        magnitude: rope.magnitude,
    })
}
