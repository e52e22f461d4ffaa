//! Room for a plan's weights.

use std::collections::{BTreeMap, HashMap};
use std::f64::consts::TAU;

use gruffle_core::{Error, Op, Program, Result, Tensor, WeightId, formats};

use crate::driver::{Address, Allocator, Fill, Memory, Purpose};
use crate::kernel::step::Rope;
use crate::plan::{Epilogue, FusionPlan, Node};
use crate::target::Target;
use crate::weights::{ResidentMatrix, RowOrder, Section, Upload, Uploader, resident_format};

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
    /// The matrix of each node that has one, by the node's index.
    pub matrices: BTreeMap<usize, ResidentMatrix>,
    /// The matrices that live in host memory, in the order of their use.
    pub streamed: Vec<StreamedMatrix>,
    /// Embedding tables, as the file has them.
    pub tables: HashMap<WeightId, Address>,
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
        for (index, node) in plan.nodes.iter().enumerate() {
            let Some(sections) = sections(program, node, target) else { continue };
            let memory = if plan.is_streamed(index) { Memory::Pinned } else { Memory::Device };
            matrices.insert(index, ResidentMatrix::allocate(sections, memory, allocator)?);
        }
        let streamed = matrices.iter_mut().filter(|(index, _)| plan.is_streamed(**index));
        let streamed = allocate_streaming(streamed.map(|(_, matrix)| matrix).collect(), allocator)?;

        let mut tables = HashMap::new();
        let mut small = HashMap::new();
        for (_, op) in program.ops() {
            for weight in op.weights().small {
                if !small.contains_key(&weight) {
                    let tensor = program.weight(weight);
                    small.extend([(
                        weight,
                        allocator.copy_of(Purpose::Weights(&tensor.name), &dequantize(tensor)?)?,
                    )]);
                }
            }
            if let Op::Embed { table } = op
                && !tables.contains_key(&table)
            {
                let tensor = program.weight(table);
                resident_format(tensor)?;
                let purpose = Purpose::Weights(&tensor.name);
                tables.insert(table, allocator.allocate(purpose, tensor.data.len(), Fill::Uninitialised)?);
            }
        }
        let ropes = program.ropes().iter().map(|rope| rope_table(rope, allocator)).collect::<Result<_>>()?;
        Ok(Self { matrices, streamed, tables, small, ropes })
    }

    /// The address of a small weight, or null for none.
    pub fn small(&self, weight: impl Into<Option<WeightId>>) -> Address {
        weight.into().map_or(0, |weight| self.small[&weight])
    }

    /// What uploads the tables and matrices. They go roughly in the file's order, which a cold disk reads best.
    pub fn uploader<'a>(&'a self, program: &'a Program) -> Result<Uploader<'a>> {
        let tables = self.tables.iter().map(|(&table, &address)| Upload::Raw(program.weight(table), address));
        Uploader::new(tables.chain(self.matrices.values().map(Upload::Matrix)))
    }
}

/// The tensors that a node multiplies by, in the row order that its epilogue needs.
fn sections(program: &Program, node: &Node, target: &Target) -> Option<Vec<Section>> {
    let tensor = |weight| program.weight(weight).clone();
    let orders = match node.matmul()?.1 {
        Epilogue::Rows { weight, .. } | Epilogue::Add { weight, .. } => {
            vec![RowOrder::AsStored(tensor(weight))]
        }
        Epilogue::Parts(parts) => {
            let tensors: Vec<_> = parts.weights().into_iter().map(tensor).collect();
            tensors.chunk_by(|a, b| a.kind == b.kind).map(|alike| RowOrder::Joined(alike.into())).collect()
        }
        Epilogue::Glu { gate, up, .. } => {
            vec![RowOrder::Gated { gate: tensor(gate), up: tensor(up), f16_out: target.has.f16_activations }]
        }
        Epilogue::Attention { weights: [q, k, v], rope, cache } => {
            let rope = Some(&program.ropes()[rope.0]);
            let head_size = program.caches()[cache.0].head_size;
            let heads = |(weight, rope)| RowOrder::heads(program.weight(weight), head_size, rope);
            [(q, rope), (k, rope), (v, None)].map(heads).into()
        }
    };
    let experts = if let Node::Moe(node) = node { Some(node.experts.count) } else { None };
    Some(orders.into_iter().map(|order| Section { order, experts }).collect())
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

fn dequantize(tensor: &Tensor) -> Result<Vec<f32>> {
    resident_format(tensor)?;
    let mut floats = vec![0.0; tensor.rows() * tensor.columns()];
    formats::dequantize(tensor.kind, &tensor.data, &mut floats);
    formats::check_finite(&floats).map_err(|_| Error::NonFiniteWeight(tensor.name.clone()))?;
    Ok(floats)
}

/// Frequencies go to the device as fixed-point turns: see `kernels/common/rope.cuh`.
fn rope_table(rope: &gruffle_core::Rope, allocator: &mut dyn Allocator) -> Result<Rope> {
    let fixed_point = |radians: &f64| ((radians / TAU).rem_euclid(1.0) * 2_f64.powi(64)) as u64;
    let mut table = |radians: &[f64]| {
        allocator.copy_of(
            Purpose::Workspace("RoPE's frequencies"),
            &Vec::from_iter(radians.iter().map(fixed_point)),
        )
    };
    let frequencies = table(&rope.frequencies)?;
    let long_frequencies = match &rope.long {
        Some(long) => table(&long.frequencies)?,
        None => frequencies,
    };
    Ok(Rope {
        frequencies,
        long_frequencies,
        pairs: rope.frequencies.len() as i32,
        magnitude: rope.magnitude,
    })
}
