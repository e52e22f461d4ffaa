//! A file's tensors, handed out once each with their shape and type checked.

use std::array;
use std::collections::BTreeMap;
use std::ops::Range;

pub use gruffle_core::formats::floats;
use gruffle_core::{Tensor, TensorType, formats};

use crate::error::{Error, Result};

/// What the names of a drafting head's tensors start with in a program.
pub const HEAD_PREFIX: &str = "head.";

/// The suffix under which a model keeps its own norm once an adapter has changed that, for further adapters.
pub const UNADAPTED: &str = ".unadapted";

pub struct Weights<'a> {
    unused: BTreeMap<&'a str, &'a Tensor>,
}

impl<'a> Weights<'a> {
    pub fn new(tensors: &'a [Tensor]) -> Self {
        let current = tensors.iter().filter(|tensor| !tensor.name.ends_with(UNADAPTED));
        Self { unused: current.map(|tensor| (tensor.name.as_str(), tensor)).collect() }
    }

    /// Hands out a head's tensors by the names that their file gives them.
    pub fn of_head(tensors: &'a [Tensor]) -> Self {
        Self { unused: tensors.iter().map(|tensor| (&tensor.name[HEAD_PREFIX.len()..], tensor)).collect() }
    }

    /// Hands out a tensor that must be there with this shape, the row length first.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<&'a Tensor> {
        self.optional(name, shape)?.ok_or_else(|| Error::Model(format!("the model lacks the tensor {name}")))
    }

    pub fn optional(&mut self, name: &str, shape: &[usize]) -> Result<Option<&'a Tensor>> {
        let Some(tensor) = self.unused.remove(name) else { return Ok(None) };
        let Tensor { name, kind, shape: found, .. } = tensor;
        if significant(found) != significant(shape) {
            return Err(Error::Model(format!(
                "tensor {name} has the shape {found:?}, but the model's keys call for {shape:?}"
            )));
        }
        if !formats::SUPPORTED.contains(kind) {
            let known = formats::SUPPORTED.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
            return Err(Error::Unsupported(format!(
                "tensor {name} has the type {kind}, which is not supported; gruffle computes with {known}"
            )));
        }
        Ok(Some(tensor))
    }

    /// Hands out the two matrices of a LoRA update, whose shapes were checked when it was added to the model.
    pub fn lora(&mut self, matrix: &str) -> Option<[&'a Tensor; 2]> {
        let [a, b] = ["a", "b"].map(|half| self.unused.remove(&*format!("{matrix}.weight.lora_{half}")));
        Some([a?, b?])
    }

    pub fn has(&self, name: &str) -> bool {
        self.unused.contains_key(name)
    }

    /// The rows of a matrix whose height no key states.
    pub fn rows_of(&self, name: &str) -> Option<usize> {
        self.unused.get(name).map(|tensor| tensor.rows())
    }

    pub fn skip(&mut self, name: &str) {
        self.unused.remove(name);
    }

    pub fn skip_layers(&mut self, layers: Range<usize>) {
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok();
        self.unused.retain(|name, _| !layer_of(name).is_some_and(|layer| layers.contains(&layer)));
    }

    /// Fails if a tensor is left that nothing read, since the model would then compute something other than it should.
    pub fn refuse_unused(self) -> Result<()> {
        let Some(first) = self.unused.keys().next() else { return Ok(()) };
        if let Some(matrix) = first.strip_suffix(".lora_a") {
            return Err(Error::Unsupported(format!(
                "a LoRA adapter of the tensor {matrix} is not supported"
            )));
        }
        let others = match self.unused.len() - 1 {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        Err(Error::Model(format!(
            "the file has the unused tensor {first}{others}: its block_count is wrong, or it is a variant of \
             its architecture that gruffle lacks"
        )))
    }
}

/// Cuts a matrix into runs of so many rows, or a vector into runs of so many elements, without a copy.
pub fn split<const N: usize>(tensor: &Tensor, sizes: [usize; N]) -> Result<[Tensor; N]> {
    let Tensor { name, kind, data, .. } = tensor;
    let is_vector = tensor.rows() != sizes.iter().sum::<usize>();
    if is_vector && sizes.iter().any(|size| !size.is_multiple_of(kind.block_weights())) {
        return Err(Error::Unsupported(format!(
            "tensor {name} has the type {kind}, but must be stored as floats"
        )));
    }
    let byte = |index: usize| match is_vector {
        true => index / kind.block_weights() * kind.block_bytes(),
        false => index * tensor.row_bytes(),
    };
    let mut end = 0;
    Ok(sizes.map(|size| {
        let start = end;
        end += size;
        let shape = if is_vector { vec![size] } else { vec![tensor.columns(), size] };
        Tensor::new(format!("{name}[{start}..{end}]"), &shape, *kind, data.slice(byte(start)..byte(end)))
    }))
}

/// De-interleaves a matrix in which runs of so many rows take turns.
pub fn split_interleaved<const N: usize>(tensor: &Tensor, rows: [usize; N]) -> [Tensor; N] {
    let bytes = |rows: &[usize]| rows.iter().sum::<usize>() * tensor.row_bytes();
    array::from_fn(|part| {
        let run = bytes(&rows[..part])..bytes(&rows[..=part]);
        let runs = Vec::from_iter(tensor.data.chunks(bytes(&rows)).map(|turn| &turn[run.clone()]));
        let shape = [tensor.columns(), runs.len() * rows[part]];
        Tensor::new(format!("{}[{part} of {N}]", tensor.name), &shape, tensor.kind, runs.concat())
    })
}

/// Copies a matrix into one with the first half of each row, and one with the second.
pub fn split_columns(tensor: &Tensor) -> Result<[Tensor; 2]> {
    let Tensor { name, kind, data, .. } = tensor;
    let columns = tensor.columns() / 2;
    if !columns.is_multiple_of(kind.block_weights()) {
        return Err(Error::Unsupported(format!("half a row of tensor {name} is no whole blocks of {kind}")));
    }
    Ok(array::from_fn(|half| {
        let runs = Vec::from_iter(data.chunks(tensor.row_bytes() / 2).skip(half).step_by(2));
        Tensor::new(format!("{name}[half {half}]"), &[columns, tensor.rows()], *kind, runs.concat())
    }))
}

/// A matrix of which each row is this vector.
pub fn repeat(vector: &Tensor, rows: usize) -> Tensor {
    Tensor::new(
        format!("{} x {rows}", vector.name),
        &[vector.columns(), rows],
        vector.kind,
        vector.data.repeat(rows),
    )
}

pub fn from_floats(name: &str, shape: &[usize], numbers: &[f32]) -> Tensor {
    Tensor::new(name, shape, TensorType::F32, bytemuck::cast_slice(numbers).to_vec())
}

/// A weight that the file only implies.
pub fn constant(value: f32, shape: &[usize]) -> Tensor {
    let data = value.to_le_bytes().repeat(shape.iter().product());
    Tensor::new(format!("{value} x {shape:?}"), shape, TensorType::F32, data)
}

/// A shape without its trailing sizes of one, which writers keep or drop as they like.
fn significant(shape: &[usize]) -> &[usize] {
    &shape[..shape.iter().rposition(|&size| size != 1).map_or(0, |last| last + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantized_matrix_is_split_between_its_blocks_and_never_within_one() {
        let matrix = |columns| formats::random_tensor("matrix", &[columns, 3], TensorType::Q4_K, 1.0, 1);
        let [left, right] = split_columns(&matrix(1024)).unwrap().map(|half| floats(&half));
        let rows = left.chunks(512).zip(right.chunks(512)).flat_map(|(left, right)| [left, right].concat());
        assert_eq!(Vec::from_iter(rows), floats(&matrix(1024)));
        assert!(split_columns(&matrix(768)).is_err());
    }
}
