//! Repacking a program's matrices into panels, and copying its embedding tables, at load.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use gruffle_core::formats::{Block, dequantize};
use gruffle_core::progress::{self, Work};
use gruffle_core::{Op, Program, Result, Tensor, TensorType, WeightId, with_block};
use gruffle_gguf::release_pages;
use half::f16;

use super::indexed;
use super::layout::Bundle;
use crate::memory::{Backing, Buffer, lines};
use crate::pool::Pool;
use crate::simd::{LANES, Line, Simd, vectorised};

/// Bytes that one task repacks.
const TASK_BYTES: usize = 1 << 18;
/// After so many tasks, the file's copy of their rows is let go: the weights are never in memory twice.
const JOB_TASKS: usize = 64;

/// Every weight that a matmul reads, in the order of their use, and every embedding table.
///
/// No step reads the model's file, so writing over it changes no answer.
#[derive(Default)]
pub struct Weights {
    bytes: Buffer<u8>,
    places: HashMap<WeightId, Place>,
    /// The embedding tables that no matmul reads, as the file stores them.
    tables: HashMap<WeightId, Buffer<u8>>,
}

struct Place {
    bytes: Range<usize>,
    /// How many matrices lie here one after another: one for each expert, or else just one.
    matrices: usize,
    /// The format of the panels, which is the file's or F16.
    kind: TensorType,
}

/// One repacked matrix. Rows of zeros fill its last panel.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub kind: TensorType,
    pub count: usize,
    pub bytes: &'a [u8],
}

impl<'a> Panels<'a> {
    pub fn is_quantized(&self) -> bool {
        self.kind.block_weights() > 1
    }

    pub fn get(&self, index: usize) -> &'a [u8] {
        let size = self.bytes.len() / self.count;
        &self.bytes[index * size..][..size]
    }
}

impl Weights {
    /// Where each weight goes, and the bytes of them all.
    fn places<S: Simd>(simd: S, program: &Program) -> (HashMap<WeightId, Place>, usize) {
        let mut places = HashMap::new();
        let mut end = 0_usize;
        for (_, op) in program.ops() {
            let (weight, matrices) = match op {
                Op::Matmul { weight, .. } => (weight, 1),
                Op::HeadMatmul { weight, heads, .. } => (weight, heads),
                Op::ExpertMatmul { weight, experts, .. } => (weight, experts.count),
                _ => continue,
            };
            places.entry(weight).or_insert_with(|| {
                let tensor = program.weight(weight);
                let kind = if needs_float_activations(program, op) { TensorType::F16 } else { tensor.kind };
                let start = end.next_multiple_of(size_of::<Line>());
                let panels = matrices * lines(tensor.rows() / matrices);
                end = start + panels * panel_bytes(simd, kind, tensor.columns());
                Place { bytes: start..end, matrices, kind }
            });
        }
        (places, end)
    }

    pub fn bytes_for<S: Simd>(simd: S, program: &Program) -> usize {
        let (places, end) = Self::places(simd, program);
        let tables = untied_tables(program, &places);
        end + tables.into_iter().map(|id| program.weight(id).data.len()).sum::<usize>()
    }

    pub fn new<S: Simd>(simd: S, pool: &mut Pool, program: &Program) -> Result<Self> {
        let (places, end) = Self::places(simd, program);
        let mut bytes = Buffer::new(&[end], "the weights", Backing::Mapped)?;
        bytes.prefer_huge_pages();
        // Weights are repacked in the order of the program, which is about that of the file.
        let mut ordered: Vec<_> = places.iter().collect();
        ordered.sort_by_key(|(_, place)| place.bytes.start);
        let advance =
            progress::start(Work::Loading, places.keys().map(|&id| program.weight(id).data.len()).sum());
        for (&id, Place { bytes: place, matrices, kind }) in ordered {
            let stored = program.weight(id);
            let tensor = if *kind == stored.kind { stored } else { &widen(stored) };
            let panels = bytes[place.clone()].chunks_mut(place.len() / matrices);
            for (panels, rows) in panels.zip(tensor.data.chunks(tensor.data.len() / matrices)) {
                repack(simd, pool, tensor, rows, panels);
                advance(stored.data.len() / matrices);
            }
        }
        let mut tables = HashMap::new();
        for id in untied_tables(program, &places) {
            tables.insert(id, copy_table(pool, program.weight(id))?);
        }
        // Readahead has brought back some pages that were already released.
        program.weights().iter().for_each(|tensor| release_pages(&tensor.data));
        Ok(Self { bytes, places, tables })
    }

    /// A weight's panels, or `None` if no matmul reads it.
    pub fn get(&self, program: &Program, id: WeightId) -> Option<Panels<'_>> {
        self.of_expert(program, id, 0)
    }

    pub fn of_expert(&self, program: &Program, id: WeightId, expert: usize) -> Option<Panels<'_>> {
        let tensor = program.weight(id);
        let Place { bytes, matrices, kind } = self.places.get(&id)?;
        let size = bytes.len() / matrices;
        let bytes = &self.bytes[bytes.start + expert * size..][..size];
        Some(Panels { kind: *kind, count: lines(tensor.rows() / matrices), bytes })
    }

    /// A token's row of an embedding table that has no panels.
    pub fn table_row(&self, program: &Program, id: WeightId, token: usize) -> &[u8] {
        let size = program.weight(id).row_bytes();
        &self.tables[&id][token * size..][..size]
    }

    pub fn memory(&self) -> usize {
        self.bytes.bytes() + self.tables.values().map(Buffer::bytes).sum::<usize>()
    }
}

/// A LayerNorm's result has outliers, so rounding it to int8 loses several times as much as Q8_0 weights do.
fn needs_float_activations(program: &Program, op: Op) -> bool {
    matches!(op, Op::Matmul { x, weight, .. }
        if program.weight(weight).kind == TensorType::Q8_0 && matches!(program.op(x), Op::LayerNorm { .. }))
}

fn widen(tensor: &Tensor) -> Tensor {
    let mut weights = vec![0.0; tensor.columns()];
    let mut halves = Vec::with_capacity(tensor.rows() * tensor.columns() * size_of::<f16>());
    for row in tensor.data.chunks(tensor.row_bytes()) {
        dequantize(tensor.kind, row, &mut weights);
        halves.extend(weights.iter().flat_map(|&weight| f16::from_f32(weight).to_le_bytes()));
    }
    release_pages(&tensor.data);
    Tensor::new(&tensor.name, &tensor.shape, TensorType::F16, halves)
}

/// The embedding tables that are not also a matmul's weight, whose panels would serve for lookups.
fn untied_tables(program: &Program, places: &HashMap<WeightId, Place>) -> HashSet<WeightId> {
    let table = |(_, op)| if let Op::Embed { table } = op { Some(table) } else { None };
    program.ops().filter_map(table).filter(|id| !places.contains_key(id)).collect()
}

fn copy_table(pool: &mut Pool, table: &Tensor) -> Result<Buffer<u8>> {
    let mut copy = Buffer::new(&[table.data.len()], "the embeddings", Backing::Mapped)?;
    copy.prefer_huge_pages();
    let job_bytes = JOB_TASKS * TASK_BYTES;
    for (to, from) in copy.chunks_mut(job_bytes).zip(table.data.chunks(job_bytes)) {
        pool.chunks(to, TASK_BYTES, |task, to| to.copy_from_slice(&from[task * TASK_BYTES..][..to.len()]));
        release_pages(from);
    }
    Ok(copy)
}

fn panel_bytes<S: Simd>(simd: S, kind: TensorType, columns: usize) -> usize {
    if let Some(format) = indexed::Format::of(simd, kind) {
        return format.panel_bytes(columns);
    }
    with_block!(kind, B => columns / B::WEIGHTS * Bundle::<S, B>::BYTES, _ => LANES * columns * kind.block_bytes())
}

fn repack<S: Simd>(simd: S, pool: &mut Pool, tensor: &Tensor, rows: &[u8], panels: &mut [u8]) {
    let (panel_bytes, row_bytes) = (panel_bytes(simd, tensor.kind, tensor.columns()), tensor.row_bytes());
    let task_panels = TASK_BYTES.div_ceil(panel_bytes);
    let job_panels = task_panels * JOB_TASKS;
    let jobs = panels.chunks_mut(job_panels * panel_bytes);
    for (panels, rows) in jobs.zip(rows.chunks(job_panels * LANES * row_bytes)) {
        pool.chunks(panels, task_panels * panel_bytes, |task, panels| {
            let rows = rows[task * task_panels * LANES * row_bytes..].chunks(LANES * row_bytes);
            for (panel, rows) in panels.chunks_mut(panel_bytes).zip(rows) {
                for (lane, row) in rows.chunks(row_bytes).enumerate() {
                    write_row(simd, tensor.kind, row, lane, panel);
                }
            }
        });
        release_pages(rows);
    }
}

fn write_row<S: Simd>(simd: S, kind: TensorType, row: &[u8], lane: usize, panel: &mut [u8]) {
    if let Some(format) = indexed::Format::of(simd, kind) {
        return format.write_row(row, lane, panel);
    }
    with_block!(kind, B => write_blocks::<S, B>(simd, row, lane, panel), _ => match kind {
        TensorType::F32 => write_floats::<4>(row, lane, panel),
        _ => write_floats::<2>(row, lane, panel),
    })
}

fn write_blocks<S: Simd, B: Block>(simd: S, row: &[u8], lane: usize, panel: &mut [u8]) {
    vectorised!(simd, {
        for (block, bundle) in
            bytemuck::cast_slice(row).iter().zip(panel.chunks_exact_mut(Bundle::<S, B>::BYTES))
        {
            Bundle::<S, B>::write(block, lane, bundle);
        }
    })
}

fn write_floats<const SIZE: usize>(row: &[u8], lane: usize, panel: &mut [u8]) {
    for (number, column) in row.as_chunks::<SIZE>().0.iter().zip(panel.chunks_exact_mut(LANES * SIZE)) {
        column[lane * SIZE..][..SIZE].copy_from_slice(number);
    }
}
