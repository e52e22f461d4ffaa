//! One matrix, to multiply with the caller's own buffers.

use std::ffi::c_void;
use std::sync::Arc;

use gruffle_core::{Result, Tensor};

use super::checks::{MAX_TOKENS, check_addresses, check_tokens};
use crate::device::Gpu;
use crate::driver::{Address, Allocations, Memory, Stream};
use crate::heuristics::matmul::{dense_gemv_tokens, token_counts_covering};
use crate::kernel::prologue::HalfType;
use crate::kernel::{Launch, Library};
use crate::launch::matmul::{
    ActivationWidths, GemmInput, Gemv, MatmulOutput, MatmulWorkspace, RowInput, RowSource, Selector,
};
use crate::target::Target;
use crate::weights::{ResidentMatrix, Upload, Uploader};

/// What a call's input and output hold.
#[derive(Clone, Copy, Debug)]
pub enum Numbers {
    /// Both are f32.
    F32,
    /// Both are floats of 16 bits.
    Half {
        /// The type of both.
        kind: HalfType,
        /// An f32 for each row, which is added before the output is rounded, or null.
        biases: Address,
    },
}

/// A resident matrix, with the kernels and the workspace to multiply by it.
pub struct Matmul {
    matrix: ResidentMatrix,
    workspace: MatmulWorkspace,
    target: Target,
    max_tokens: usize,
    allocations: Allocations,
    library: Arc<Library>,
}

impl Matmul {
    /// Uploads and repacks the weights, and compiles for calls of up to `max_tokens`.
    pub fn new(gpu: &Gpu, weights: &Tensor, max_tokens: usize) -> Result<Self> {
        check_tokens(max_tokens, MAX_TOKENS)?;
        let target = gpu.target();
        let (allocations, (mut matrix, workspace)) = Allocations::make(&gpu.library.context, |allocator| {
            let sections = vec![weights.clone().into()];
            let matrix = ResidentMatrix::allocate(sections, Memory::Device, allocator)?;
            let mut widths = ActivationWidths::default();
            widths.include(&matrix, false, &target);
            Ok((matrix, MatmulWorkspace::allocate(&target, max_tokens, widths, allocator)?))
        })?;
        Uploader::new([Upload::Matrix(&matrix)])?.run(&gpu.library)?;
        // The sections would keep the caller's weights alive in host memory.
        matrix.sections.clear();

        let matmul =
            Self { matrix, workspace, target, max_tokens, allocations, library: gpu.library.clone() };
        matmul.prepare(Numbers::F32)?;
        Ok(matmul)
    }

    /// Compiles for calls with these numbers.
    pub fn prepare(&self, numbers: Numbers) -> Result<()> {
        let counts = token_counts_covering(self.max_tokens).filter(|&tokens| tokens > 0);
        self.library
            .prepare(&Vec::from_iter(counts.flat_map(|tokens| self.launches(numbers, [0, 0], tokens))))
    }

    /// Queues `output[token][row] = weights[row] . input[token]` on a stream.
    ///
    /// # Safety
    /// The stream is null or belongs to the device's primary context. The buffers are on the device, of the
    /// right type and size, and valid until the work is done. No earlier call is still running on another stream.
    pub unsafe fn launch(
        &mut self,
        numbers: Numbers,
        [input, output]: [Address; 2],
        tokens: usize,
        stream: *mut c_void,
    ) -> Result<()> {
        check_tokens(tokens, self.max_tokens)?;
        if tokens == 0 {
            return Ok(());
        }
        check_addresses("the input and the output", &[input, output])?;
        if let Numbers::Half { biases: biases @ 1.., .. } = numbers {
            check_addresses("the biases", &[biases])?;
        }
        let launches = self.launches(numbers, [input, output], tokens);
        // SAFETY: the caller's promises.
        unsafe { self.library.run(&Stream::borrowed(&self.library.context, stream), &launches) }
    }

    /// The bytes that are allocated on the device.
    pub fn memory(&self) -> usize {
        self.allocations.device_bytes()
    }

    fn launches(&self, numbers: Numbers, [input, output]: [Address; 2], tokens: usize) -> Vec<Launch> {
        let Self { matrix, target, .. } = self;
        let (source, output) = match numbers {
            Numbers::F32 => (RowSource::Plain(input), MatmulOutput::rows(output, matrix.rows, false)),
            Numbers::Half { kind, biases } => {
                (RowSource::Half(kind, input), MatmulOutput::half_rows(kind, output, matrix.rows, biases))
            }
        };
        let input = RowInput { source, norm: None };
        let gemv_tokens = dense_gemv_tokens(matrix.bytes, matrix.packed_gemv(1, target).is_some(), target);
        match tokens <= gemv_tokens && matrix.fits_gemv(1, target) {
            true => vec![Gemv { matrix, selector: Selector::Dense, input, output, tokens }.launch(target)],
            false => self.workspace.dense_gemm(matrix, GemmInput::Rows(input), output, tokens),
        }
    }
}
