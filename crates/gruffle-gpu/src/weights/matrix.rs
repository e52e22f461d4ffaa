//! The room that a repacked matrix takes: see `kernels/weights/slab.cuh`.

use std::sync::OnceLock;

use gruffle_core::{Error, Result, Tensor, TensorType, formats};

use super::section::{RowOrder, Section};
use crate::driver::{Address, Allocator, Fill, Memory, Purpose};
use crate::heuristics::matmul::{GemmShape, GemvConfig, GemvShape, slab_bytes};
use crate::kernel::weights::{Matrix, WeightStats};
use crate::target::Target;
use crate::target::constants::{BLOCK_K, MAX_FORMATS, STRIP};

/// One or more tensors with the same columns, repacked into one matrix of slabs.
#[derive(Debug)]
pub struct ResidentMatrix {
    pub sections: Vec<Section>,
    /// The first row of each section.
    pub section_starts: Vec<usize>,
    /// The format that the kernels read each section in, with equal neighbours taken as one.
    pub formats: Vec<TensorType>,
    /// The size of a slab in the largest format.
    pub slab_bytes: usize,
    /// The rows up to the last that is not padding.
    pub rows: usize,
    /// The rows that make a result: those of one expert without its padding, or else all.
    pub used_rows: usize,
    pub columns: usize,
    /// What the kernels are given. For a streamed or cached matrix, its slabs are where it arrives on the device.
    pub args: Matrix,
    /// Where the slabs are kept, which is pinned host memory for a streamed or cached matrix.
    pub storage: Address,
    /// The size of all slabs.
    pub bytes: usize,
    /// The absmax of each column, which repacking measures for a GLU that writes f16. It is null otherwise.
    pub column_absmax: Address,
    pub(super) stats: Address,
    pub(super) row_norm_product: OnceLock<f32>,
}

impl ResidentMatrix {
    /// Makes room for up to [`MAX_FORMATS`] formats, with the slabs in `memory`.
    pub fn allocate(sections: Vec<Section>, memory: Memory, allocator: &mut dyn Allocator) -> Result<Self> {
        let first = sections[0].tensor();
        let columns = first.columns();
        if !columns.is_multiple_of(4) {
            let why =
                format!("tensor {} has rows of {columns}, and the GPU needs a multiple of 4", first.name);
            return Err(Error::Unsupported(why));
        }
        let k_blocks = columns.div_ceil(BLOCK_K);
        let mut formats = Vec::new();
        let mut section_starts = Vec::new();
        let mut format_ends = [0; MAX_FORMATS];
        let (mut rows, mut padded_rows) = (0, 0);
        let (mut bytes, mut largest_slab) = (0, 0);
        for section in &sections {
            let (format, slab) = resident_format(section.tensor())?;
            section_starts.push(padded_rows);
            rows = padded_rows + section.rows();
            padded_rows += section.padded_rows();
            bytes += section.padded_rows() / STRIP * k_blocks * slab;
            largest_slab = slab.max(largest_slab);
            if formats.last() != Some(&format) {
                formats.push(format);
            }
            format_ends[formats.len() - 1] = (padded_rows / STRIP) as i32;
        }

        let on_device = Purpose::Weights(&first.name);
        let slabs =
            allocator.allocate(Purpose::weights_in(memory, &first.name), bytes, Fill::Uninitialised)?;
        let row_scales =
            allocator.allocate(on_device, padded_rows * size_of::<f32>(), Fill::Uninitialised)?;
        let row_biases = match sections.iter().any(Section::has_bias) {
            true => allocator.allocate(on_device, padded_rows * size_of::<f32>(), Fill::Uninitialised)?,
            false => 0,
        };
        let column_absmax = match sections[0].order {
            RowOrder::Gated { f16_out: true } => {
                allocator.allocate(on_device, columns * size_of::<f32>(), Fill::Zeros)?
            }
            _ => 0,
        };
        Ok(Self {
            stats: allocator.allocate(on_device, size_of::<WeightStats>(), Fill::Zeros)?,
            used_rows: if sections[0].experts.is_some() { sections[0].used_rows() } else { rows },
            sections,
            section_starts,
            formats,
            slab_bytes: largest_slab,
            rows,
            columns,
            args: Matrix { slabs, row_scales, row_biases, format_ends, k_blocks: k_blocks as i32 },
            storage: slabs,
            bytes,
            column_absmax,
            row_norm_product: OnceLock::new(),
        })
    }

    pub fn k_blocks(&self) -> usize {
        self.args.k_blocks as usize
    }

    pub fn gemm_shape(&self, tokens: usize) -> GemmShape {
        GemmShape { rows: self.rows, k_blocks: self.k_blocks(), tokens, slab_bytes: self.slab_bytes }
    }

    /// The shape of a GEMV whose rows consist of so many of this matrix's.
    pub fn gemv_shape(&self, segments: usize) -> GemvShape {
        GemvShape {
            segments,
            k_blocks: self.k_blocks(),
            slab_bytes: self.slab_bytes,
            has_quantized: self.has_quantized(),
        }
    }

    /// Whether a GEMV has the shared memory for an input of so many of this matrix's rows. A GEMM takes any length.
    pub fn fits_gemv(&self, segments: usize, target: &Target) -> bool {
        GemvConfig::choose(self.gemv_shape(segments), target).is_some()
    }

    /// How a dense GEMV packs its tokens, if that pays with an input that is made of so many rows of f32.
    pub fn packed_gemv(&self, input_rows: usize, target: &Target) -> Option<GemvConfig> {
        GemvConfig::packed(self.gemv_shape(1), self.bytes, input_rows, target)
    }

    /// The columns of the first section's result, for one expert if it has experts.
    pub fn result_width(&self) -> usize {
        self.sections[0].stored_rows()
    }

    /// The first row of each tensor that was joined.
    pub fn part_starts(&self) -> impl Iterator<Item = usize> {
        let sections = self.sections.iter().zip(&self.section_starts);
        sections.flat_map(|(section, start)| section.joined_rows().map(move |rows| start + rows.start))
    }

    /// The norm of the longest gate row times that of the longest up row. It is one until the upload has measured it.
    pub fn row_norm_product(&self) -> f32 {
        self.row_norm_product.get().copied().unwrap_or(1.0)
    }

    pub fn has_floats(&self) -> bool {
        self.formats.contains(&TensorType::F16)
    }

    pub fn has_quantized(&self) -> bool {
        self.formats.iter().any(|&format| format != TensorType::F16)
    }
}

/// The format that the matmuls read a tensor's slabs in, and the size of a slab. All floats are held as f16.
pub fn resident_format(tensor: &Tensor) -> Result<(TensorType, usize)> {
    let format = if tensor.kind.block_weights() == 1 { TensorType::F16 } else { tensor.kind };
    slab_bytes(tensor.kind).map(|bytes| (format, bytes)).ok_or_else(|| {
        Error::Unsupported(format!("tensor {} is in {}, which the GPU cannot read", tensor.name, tensor.kind))
    })
}

/// The numbers of a small tensor. NaN or infinity among them is an error.
pub fn as_floats(tensor: &Tensor) -> Result<Vec<f32>> {
    resident_format(tensor)?;
    let floats = formats::floats(tensor);
    formats::check_finite(&floats).map_err(|_| Error::NonFiniteWeight(tensor.name.clone()))?;
    Ok(floats)
}
