//! Weights on the device: how a projection's tensors become one matrix of slabs, and getting them there.

mod upload;

use std::ops::Range;

use gruffle_core::{Error, Pairing, Result, Rope, Tensor, TensorType};

pub use upload::{Upload, staging_bytes, upload};

use crate::driver::Address;
use crate::experts::EXPERT_ROWS;
use crate::kernel::args;
use crate::resources::{Allocate, Fill};

/// Rows in a slab.
pub const STRIP: usize = 16;
/// Columns in a slab.
pub const CHUNK: usize = 128;
/// A run's rows are padded with zeros to a multiple of the tallest tile's, so that a tile has one format.
pub const ROW_PADDING: usize = 256;
/// A head's elements are padded with zeros to a multiple of this.
pub const HEAD_PADDING: usize = 16;

/// The bytes of a slab, for the formats that have kernels.
pub fn slab_bytes(format: TensorType) -> Option<usize> {
    use TensorType::*;
    let (bits, more_bytes) = match format {
        F32 | F16 | BF16 => (16, 0),
        Q4_0 => (4, 128),
        Q4_1 => (4, 256),
        Q5_0 => (5, 128),
        Q5_1 => (5, 256),
        Q8_0 => (8, 128),
        Q2_K => (2, 192),
        Q3_K => (3, 160),
        Q4_K => (4, 160),
        Q5_K => (5, 160),
        Q6_K => (6, 160),
        IQ4_NL | NVFP4 => (4, 128),
        IQ4_XS => (4, 96),
        MXFP4 => (4, 64),
        IQ3_S => (3, 128),
        IQ3_XXS => (3, 32),
        IQ2_S => (2, 160),
        IQ2_XS => (2, 96),
        IQ2_XXS => (2, 32),
        IQ1_M => (1, 224),
        IQ1_S => (1, 160),
        _ => return None,
    };
    Some(STRIP * CHUNK * bits / 8 + more_bytes)
}

/// The order in which a run holds the rows of a file.
#[derive(Clone, Debug)]
pub enum Order {
    /// As they are.
    Plain(Tensor),
    /// Several of one format, each from the start of a strip.
    Joined(Vec<Tensor>),
    /// Gate and up in turn. If the results are packed, in the order of the next operand's columns.
    Gated { gate: Tensor, up: Tensor, packed: bool },
    /// Each head padded. `halves` pairs, whose elements are that far apart, are brought side by side.
    Heads { tensor: Tensor, head_size: usize, halves: usize },
    /// Experts of one shape, each padded to whole tiles.
    Experts(Vec<Order>),
}

impl Order {
    pub fn heads(tensor: &Tensor, head_size: usize, rope: Option<&Rope>) -> Self {
        let halves =
            rope.filter(|rope| rope.pairing == Pairing::Halves).map_or(0, |rope| rope.frequencies.len());
        Self::Heads { tensor: tensor.clone(), head_size, halves }
    }

    /// The same for each of `count` experts, whose matrices its tensors hold one after another.
    pub fn of_experts(self, count: usize) -> Self {
        let own = |tensor: &Tensor, expert: usize| {
            let bytes = tensor.data.len() / count;
            let data = tensor.data.slice(expert * bytes..(expert + 1) * bytes);
            Tensor::new(&tensor.name, &[tensor.columns(), tensor.rows() / count], tensor.kind, data)
        };
        let order = |expert| match &self {
            Self::Gated { gate, up, packed } => {
                Self::Gated { gate: own(gate, expert), up: own(up, expert), packed: *packed }
            }
            _ => Self::Plain(own(self.tensor(), expert)),
        };
        Self::Experts((0..count).map(order).collect())
    }

    fn is_packed_unit(&self) -> bool {
        match self {
            Self::Experts(experts) => experts[0].is_packed_unit(),
            _ => matches!(self, Self::Gated { packed: true, .. }),
        }
    }

    fn tensor(&self) -> &Tensor {
        match self {
            Self::Experts(experts) => experts[0].tensor(),
            Self::Joined(tensors) => &tensors[0],
            Self::Plain(tensor) | Self::Gated { gate: tensor, .. } | Self::Heads { tensor, .. } => tensor,
        }
    }

    /// The rows that each of its tensors takes, if it is joined.
    fn joined_rows(&self) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
        let (tensors, mut end) = (if let Self::Joined(tensors) = self { &tensors[..] } else { &[] }, 0_usize);
        tensors.iter().map(move |tensor| {
            let start = end.next_multiple_of(STRIP);
            end = start + tensor.rows();
            (tensor, start..end)
        })
    }

    /// Resident rows, without those that only pad the end.
    fn rows(&self) -> usize {
        match self {
            Self::Plain(tensor) => tensor.rows(),
            Self::Experts(experts) => experts.len() * experts[0].rows().next_multiple_of(EXPERT_ROWS),
            Self::Joined(_) => self.joined_rows().last().map_or(0, |(_, rows)| rows.end),
            Self::Gated { gate, .. } => 2 * gate.rows().next_multiple_of(CHUNK),
            Self::Heads { tensor, head_size, .. } => {
                tensor.rows() / head_size * head_size.next_multiple_of(HEAD_PADDING)
            }
        }
    }

    fn padded_rows(&self) -> usize {
        self.rows().next_multiple_of(ROW_PADDING)
    }

    /// The tensor and the row that a resident row comes from, unless it is padding.
    fn source(&self, row: usize) -> Option<(&Tensor, usize)> {
        let (tensor, row) = match self {
            Self::Plain(tensor) => (tensor, row),
            Self::Experts(experts) => {
                let each = self.rows() / experts.len();
                return experts.get(row / each)?.source(row % each);
            }
            Self::Joined(_) => self
                .joined_rows()
                .find_map(|(tensor, rows)| rows.contains(&row).then(|| (tensor, row - rows.start)))?,
            Self::Gated { gate, up, packed } => {
                ([gate, up][row % 2], if *packed { column_at(row / 2) } else { row / 2 })
            }
            Self::Heads { tensor, head_size, halves } => {
                let padded = head_size.next_multiple_of(HEAD_PADDING);
                let element = Some(row % padded).filter(|element| element < head_size)?;
                let element = if element < 2 * halves { element / 2 + element % 2 * halves } else { element };
                (tensor, row / padded * head_size + element)
            }
        };
        (row < tensor.rows()).then_some((tensor, row))
    }
}

/// The column at a place of an operand: see `kernels/matmul/operand.cuh`.
fn column_at(place: usize) -> usize {
    place / CHUNK * CHUNK + place % 8 / 2 * 32 + place % CHUNK / 8 * 2 + place % 2
}

/// The shape of a resident matrix, and where it is.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// Of each run, with neighbours of the same layout taken as one.
    pub formats: Vec<TensorType>,
    /// Of the largest slab.
    pub slab_bytes: usize,
    /// Up to the last that is not padding.
    pub rows: usize,
    pub columns: usize,
    /// The first row of each [`Order`] that it was made from.
    pub starts: Vec<usize>,
    /// The first row of each tensor that was joined.
    pub part_starts: Vec<usize>,
    pub args: args::Matrix,
    /// Where its slabs are kept. Those of a streamed matrix are read from another place.
    pub home: Address,
    /// Of its slabs.
    pub bytes: usize,
    /// The product of the lengths of its longest even row and its longest odd row. The upload measures it.
    pub pair_bound: f32,
    /// The largest magnitude in each column, which the upload measures for a packed gated unit. Otherwise null.
    pub column_tops: Address,
    survey: Address,
}

impl Matrix {
    /// Makes room for up to three runs with the same columns, whose slabs are allocated as `fill`.
    pub fn allocate(runs: &[Order], fill: Fill, allocate: &mut Allocate) -> Result<Self> {
        let first = runs[0].tensor();
        let (columns, chunks) = (first.columns(), first.columns().div_ceil(CHUNK));
        if !columns.is_multiple_of(4) {
            let why =
                format!("tensor {} has rows of {columns}, and the GPU needs a multiple of 4", first.name);
            return Err(Error::Unsupported(why));
        }
        let (mut formats, mut starts, mut run_ends) = (Vec::new(), Vec::new(), [0; 3]);
        let (mut padded_rows, mut bytes, mut largest, mut part_starts) = (0, 0, 0, Vec::new());
        for run in runs {
            let (format, slab) = resident_format(run.tensor())?;
            starts.push(padded_rows);
            part_starts.extend(run.joined_rows().map(|(_, rows)| padded_rows + rows.start));
            padded_rows += run.padded_rows();
            bytes += run.padded_rows() / STRIP * chunks * slab;
            largest = slab.max(largest);
            if formats.last() != Some(&format) {
                formats.push(format);
            }
            run_ends[formats.len() - 1] = (padded_rows / STRIP) as i32;
        }
        let purpose = format!("tensor {}", first.name);
        let slabs = allocate(&purpose, bytes, fill)?;
        let row_scales = allocate(&purpose, padded_rows * size_of::<f32>(), Fill::Later)?;
        Ok(Self {
            formats,
            slab_bytes: largest,
            rows: starts[runs.len() - 1] + runs[runs.len() - 1].rows(),
            columns,
            starts,
            part_starts,
            args: args::Matrix { slabs, row_scales, run_ends, chunks: chunks as i32 },
            home: slabs,
            bytes,
            pair_bound: 1.0,
            column_tops: match runs[0].is_packed_unit() {
                true => allocate(&purpose, columns * size_of::<f32>(), Fill::Zeros)?,
                false => 0,
            },
            survey: allocate(&purpose, size_of::<args::Survey>(), Fill::Zeros)?,
        })
    }

    pub fn chunks(&self) -> usize {
        self.args.chunks as usize
    }

    /// Whether a run is of floats, and whether one is quantized.
    pub fn has_floats_and_codes(&self) -> [bool; 2] {
        [true, false].map(|floats| self.formats.iter().any(|&format| (format == TensorType::F16) == floats))
    }
}

/// The format whose matmuls read a tensor's slabs, and the size of those.
pub fn resident_format(tensor: &Tensor) -> Result<(TensorType, usize)> {
    let format = if tensor.kind.block_weights() == 1 { TensorType::F16 } else { tensor.kind };
    slab_bytes(tensor.kind).map(|bytes| (format, bytes)).ok_or_else(|| {
        Error::Unsupported(format!("tensor {} is in {}, which the GPU cannot read", tensor.name, tensor.kind))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(name: &str, rows: usize) -> Tensor {
        Tensor::new(name, &[4, rows], TensorType::F16, vec![0; 8 * rows])
    }

    fn sources(order: &Order) -> Vec<Option<(&str, usize)>> {
        (0..order.padded_rows())
            .map(|row| order.source(row).map(|(tensor, row)| (&*tensor.name, row)))
            .collect()
    }

    #[test]
    fn gates_stand_beside_their_ups_and_each_row_is_there_once() {
        let order = Order::Gated { gate: tensor("gate", 172), up: tensor("up", 172), packed: true };
        let rows = sources(&order);
        assert_eq!(
            rows[..6],
            [("gate", 0), ("up", 0), ("gate", 1), ("up", 1), ("gate", 32), ("up", 32)].map(Some)
        );
        let mut gates: Vec<_> = rows.iter().step_by(2).flatten().map(|(_, row)| *row).collect();
        gates.sort_unstable();
        assert_eq!((gates, rows.len()), ((0..172).collect(), 512));
    }

    #[test]
    fn heads_are_padded_and_their_halves_paired() {
        let order = Order::Heads { tensor: tensor("q", 20), head_size: 10, halves: 3 };
        let rows: Vec<_> =
            sources(&order).iter().map(|source| source.map_or(-1, |(_, row)| row as i32)).collect();
        assert_eq!(rows[..19], [0, 3, 1, 4, 2, 5, 6, 7, 8, 9, -1, -1, -1, -1, -1, -1, 10, 13, 11]);
        assert!(rows[26..].iter().all(|&row| row == -1));
    }
}
