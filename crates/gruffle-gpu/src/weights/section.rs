//! Which row of the file each row of a resident matrix comes from.
//!
//! Rows are reordered at load so that an epilogue finds what it combines in one thread's accumulators.

use std::ops::Range;

use gruffle_core::{Pairing, Rope, Tensor};

use crate::heuristics::matmul::ROW_PADDING;
use crate::heuristics::moe::MOE_TILE_ROWS;
use crate::kernel::matmul::f16_column_at;
use crate::target::constants::{BLOCK_K, HEAD_PADDING, STRIP};

/// The order in which a section holds the rows of its tensors.
#[derive(Clone, Debug)]
pub enum RowOrder {
    AsStored(Tensor),
    /// Several tensors of one format, each from the start of a strip.
    Joined(Vec<Tensor>),
    /// Gate and up rows alternate. With `f16_out`, the pairs come in the column order of the next GEMM's activations.
    Gated {
        gate: Tensor,
        up: Tensor,
        f16_out: bool,
    },
    /// Each head is padded. Its first `neox_pairs` RoPE pairs, whose elements lie that far apart, become neighbours.
    Heads {
        tensor: Tensor,
        head_size: usize,
        neox_pairs: usize,
    },
}

impl RowOrder {
    pub fn heads(tensor: &Tensor, head_size: usize, rope: Option<&Rope>) -> Self {
        let neox_pairs = match rope {
            Some(rope) if rope.pairing == Pairing::Halves => rope.frequencies.len(),
            _ => 0,
        };
        Self::Heads { tensor: tensor.clone(), head_size, neox_pairs }
    }
}

/// Consecutive rows of a resident matrix that have one [`RowOrder`], and so one format.
#[derive(Clone, Debug)]
pub struct Section {
    pub order: RowOrder,
    /// The experts that the tensors hold one after another, if they do. Each is ordered and padded by itself.
    pub experts: Option<usize>,
}

impl From<RowOrder> for Section {
    fn from(order: RowOrder) -> Self {
        Self { order, experts: None }
    }
}

impl Section {
    /// The first tensor, which has the format and the columns of them all.
    pub fn tensor(&self) -> &Tensor {
        match &self.order {
            RowOrder::Joined(tensors) => &tensors[0],
            RowOrder::AsStored(tensor)
            | RowOrder::Gated { gate: tensor, .. }
            | RowOrder::Heads { tensor, .. } => tensor,
        }
    }

    /// Each joined tensor with its resident rows. There are none in any other order.
    pub fn joined_rows(&self) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
        let tensors = if let RowOrder::Joined(tensors) = &self.order { &tensors[..] } else { &[] };
        tensors.iter().scan(0_usize, |end, tensor| {
            let start = end.next_multiple_of(STRIP);
            *end = start + tensor.rows();
            Some((tensor, start..*end))
        })
    }

    /// The resident rows, without those that only pad the end.
    pub fn rows(&self) -> usize {
        self.experts.unwrap_or(1) * self.rows_per_expert()
    }

    pub fn padded_rows(&self) -> usize {
        self.rows().next_multiple_of(ROW_PADDING)
    }

    /// The tensor and the row that a resident row comes from, unless it is padding.
    pub fn source(&self, resident_row: usize) -> Option<(&Tensor, usize)> {
        let expert = resident_row / self.rows_per_expert();
        let row = resident_row % self.rows_per_expert();
        let (tensor, row) = match &self.order {
            RowOrder::AsStored(tensor) => (tensor, row),
            RowOrder::Joined(_) => {
                let (tensor, rows) = self.joined_rows().find(|(_, rows)| rows.contains(&row))?;
                (tensor, row - rows.start)
            }
            RowOrder::Gated { gate, up, f16_out } => {
                ([gate, up][row % 2], if *f16_out { f16_column_at(row / 2) } else { row / 2 })
            }
            RowOrder::Heads { tensor, head_size, neox_pairs } => {
                let padded = head_size.next_multiple_of(HEAD_PADDING);
                let element = Some(row % padded).filter(|element| element < head_size)?;
                let element =
                    if element < 2 * neox_pairs { element / 2 + element % 2 * neox_pairs } else { element };
                (tensor, row / padded * head_size + element)
            }
        };
        let stored_rows = self.stored_rows(tensor);
        (row < stored_rows && resident_row < self.rows()).then_some((tensor, expert * stored_rows + row))
    }

    /// The rows that a tensor has for each expert.
    fn stored_rows(&self, tensor: &Tensor) -> usize {
        tensor.rows() / self.experts.unwrap_or(1)
    }

    fn rows_per_expert(&self) -> usize {
        let stored_rows = self.stored_rows(self.tensor());
        let rows = match &self.order {
            RowOrder::AsStored(_) => stored_rows,
            RowOrder::Joined(_) => self.joined_rows().last().map_or(0, |(_, rows)| rows.end),
            RowOrder::Gated { .. } => 2 * stored_rows.next_multiple_of(BLOCK_K),
            RowOrder::Heads { head_size, .. } => {
                stored_rows / head_size * head_size.next_multiple_of(HEAD_PADDING)
            }
        };
        if self.experts.is_some() { rows.next_multiple_of(MOE_TILE_ROWS) } else { rows }
    }
}

#[cfg(test)]
mod tests {
    use gruffle_core::TensorType;

    use super::*;

    fn tensor(name: &str, rows: usize) -> Tensor {
        Tensor::new(name, &[4, rows], TensorType::F16, vec![0; 8 * rows])
    }

    fn sources(section: &Section) -> Vec<Option<(&str, usize)>> {
        let source = |row| section.source(row).map(|(tensor, row)| (&*tensor.name, row));
        (0..section.padded_rows()).map(source).collect()
    }

    fn source_rows(section: &Section) -> Vec<i32> {
        sources(section).iter().map(|source| source.map_or(-1, |(_, row)| row as i32)).collect()
    }

    #[test]
    fn gates_stand_beside_their_ups_and_each_row_is_there_once() {
        let section =
            RowOrder::Gated { gate: tensor("gate", 172), up: tensor("up", 172), f16_out: true }.into();
        let rows = sources(&section);
        assert_eq!(
            rows[..6],
            [("gate", 0), ("up", 0), ("gate", 1), ("up", 1), ("gate", 32), ("up", 32)].map(Some)
        );
        let mut gates: Vec<_> = rows.iter().step_by(2).flatten().map(|(_, row)| *row).collect();
        gates.sort_unstable();
        assert_eq!((gates, rows.len()), ((0..172).collect(), 512));
    }

    #[test]
    fn heads_are_padded_and_their_neox_pairs_become_neighbours() {
        let rows =
            source_rows(&RowOrder::Heads { tensor: tensor("q", 20), head_size: 10, neox_pairs: 3 }.into());
        assert_eq!(rows[..19], [0, 3, 1, 4, 2, 5, 6, 7, 8, 9, -1, -1, -1, -1, -1, -1, 10, 13, 11]);
        assert!(rows[26..].iter().all(|&row| row == -1));
    }

    #[test]
    fn each_expert_starts_a_tile() {
        let rows = source_rows(&Section { order: RowOrder::AsStored(tensor("bank", 6)), experts: Some(3) });
        let held: Vec<_> = rows.iter().copied().enumerate().filter(|&(_, row)| row >= 0).collect();
        assert_eq!(held, [(0, 0), (1, 1), (128, 2), (129, 3), (256, 4), (257, 5)]);
    }
}
