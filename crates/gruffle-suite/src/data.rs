//! Seeded inputs and weights.

use gruffle_core::{Tensor, TensorType, formats, split_mix};

/// Rows in a table of inputs.
pub const INPUTS: usize = 61;

/// A stream of random numbers, and of tensors whose names differ.
pub struct Random {
    seed: u64,
    drawn: u64,
}

impl Random {
    /// Seeds a stream by a name, so that a case's data does not depend on which others run.
    pub fn named(name: &str) -> Self {
        Self { seed: name.bytes().fold(0, |seed, byte| split_mix(seed, byte.into())), drawn: 0 }
    }

    pub fn bits(&mut self) -> u64 {
        self.drawn += 1;
        split_mix(self.seed, self.drawn)
    }

    pub fn below(&mut self, count: usize) -> usize {
        (self.bits() % count as u64) as usize
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|last| items.swap(last, self.below(last + 1)));
    }

    /// Normal numbers around zero, by Box and Muller's method.
    pub fn gaussian(&mut self, count: usize, std: f32) -> Vec<f32> {
        let draw = |_| {
            let bits = self.bits();
            let [radius, turn] = [bits >> 41, bits & 0x7f_ffff].map(|x| (x as f32 + 0.5) / 8_388_608.0);
            std * (-2.0 * radius.ln()).sqrt() * (std::f32::consts::TAU * turn).cos()
        };
        (0..count).map(draw).collect()
    }

    /// Quantizes `values` into a tensor with rows of `columns`.
    pub fn tensor(&mut self, kind: TensorType, columns: usize, values: &[f32]) -> Tensor {
        let mut data = vec![0; values.len() / kind.block_weights() * kind.block_bytes()];
        formats::quantize(kind, values, &mut data).expect("the cases' values fit every format");
        Tensor::new(self.name(), &[columns, values.len() / columns], kind, data)
    }

    /// Random blocks, which use every code and scale bit.
    pub fn blocks(&mut self, kind: TensorType, rows: usize, columns: usize, std: f32) -> Tensor {
        formats::random_tensor(&self.name(), &[columns, rows], kind, std, self.bits())
    }

    /// Random blocks that keep the size of what they multiply.
    pub fn weight(&mut self, kind: TensorType, rows: usize, columns: usize) -> Tensor {
        self.blocks(kind, rows, columns, (columns as f32).sqrt().recip())
    }

    /// A table of normal inputs.
    pub fn inputs(&mut self, columns: usize, std: f32) -> Tensor {
        let values = self.gaussian(INPUTS * columns, std);
        self.tensor(TensorType::F32, columns, &values)
    }

    /// A table whose rows take turns at the ways to overflow or underflow a narrow type.
    pub fn extreme_inputs(&mut self, columns: usize) -> Tensor {
        let mut values = self.gaussian(INPUTS * columns, 1.0);
        for (index, row) in values.chunks_mut(columns).enumerate() {
            match index % 6 {
                0 => row[32 * self.below(columns / 32)..][..32].fill(3000.0),
                1 => [1e5, -1e5].into_iter().for_each(|outlier| row[self.below(columns)] = outlier),
                2 => row.fill(0.0),
                3 => row.iter_mut().for_each(|x| *x *= 1e-6),
                4 => row.iter_mut().for_each(|x| *x *= 1e5),
                _ => {}
            }
        }
        self.tensor(TensorType::F32, columns, &values)
    }

    /// A norm's gains, around one.
    pub fn gain(&mut self, kind: TensorType, columns: usize) -> Tensor {
        let values: Vec<f32> = self.gaussian(columns, 0.25).iter().map(|x| 1.0 + x).collect();
        self.tensor(kind, columns, &values)
    }

    fn name(&mut self) -> String {
        format!("random.{:016x}", self.bits())
    }
}

/// Whether a format can hold a weight that is not finite, which NVFP4 cannot.
pub fn can_poison(kind: TensorType) -> bool {
    kind != TensorType::NVFP4
}

/// Sets every bit of one block in a row, which makes its weights NaN, or in MXFP4 infinite.
pub fn poison(tensor: &Tensor, row: usize) -> Tensor {
    let mut data = tensor.data.to_vec();
    data[row * tensor.row_bytes()..][..tensor.kind.block_bytes()].fill(0xff);
    Tensor::new(&tensor.name, &tensor.shape, tensor.kind, data)
}
