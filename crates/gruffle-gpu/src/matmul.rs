//! One matrix, to multiply with the caller's own buffers.

use std::collections::HashSet;
use std::ffi::c_void;
use std::sync::Arc;

use gruffle_core::{Error, Result, Tensor};

use crate::Gpu;
use crate::driver::{Address, Stream};
use crate::kernel::{Launch, Library};
use crate::projection::{Input, Output, Projector, Widths};
use crate::resources::{Allocations, Fill};
use crate::weights::{Matrix, Order, Upload, upload};

/// A resident matrix, with the kernels and the scratch memory to multiply it.
pub struct Matmul {
    matrix: Matrix,
    projector: Projector,
    most_tokens: usize,
    allocations: Allocations,
    library: Arc<Library>,
}

impl Matmul {
    /// Uploads and repacks the weights, and compiles for calls of up to `most_tokens`.
    pub fn new(gpu: &Gpu, weights: &Tensor, most_tokens: usize) -> Result<Self> {
        if most_tokens > 1 << 30 {
            return Err(Error::Batch(format!("{most_tokens} tokens, where the limit is 2^30")));
        }
        let runs = [Order::Plain(weights.clone())];
        let (allocations, (mut matrix, projector)) = Allocations::make(&gpu.library.context, |allocate| {
            let matrix = Matrix::allocate(&runs, Fill::Later, allocate)?;
            let mut widths = Widths::default();
            widths.include(&matrix, false, &gpu.target);
            Ok((matrix, Projector::allocate(&gpu.target, most_tokens, widths, allocate)?))
        })?;
        upload(&gpu.library, &mut [Upload::Matrix(&runs, &mut matrix)])?;
        let matmul = Self { matrix, projector, most_tokens, allocations, library: gpu.library.clone() };
        let mut kernels = HashSet::new();
        for tokens in Projector::token_counts(most_tokens).filter(|&tokens| tokens > 0) {
            kernels.extend(matmul.launches(0, 0, tokens)?.into_iter().map(|launch| launch.kernel));
        }
        gpu.library.prepare(&kernels)?;
        Ok(matmul)
    }

    /// Queues `output[token][row] = weights[row] . input[token]` on a stream.
    ///
    /// # Safety
    /// The stream is null or belongs to the device's primary context. Both buffers are f32 on the device, of
    /// the right size, and valid until the work is done. No earlier call is still running on another stream.
    pub unsafe fn launch(
        &mut self,
        input: Address,
        output: Address,
        tokens: usize,
        stream: *mut c_void,
    ) -> Result<()> {
        if tokens > self.most_tokens {
            return Err(Error::Batch(format!("{tokens} tokens, where the limit is {}", self.most_tokens)));
        }
        if tokens == 0 {
            return Ok(());
        }
        if [input, output].iter().any(|&address| address == 0 || !address.is_multiple_of(16)) {
            return Err(Error::Batch(
                "the input and the output must be device addresses aligned to 16 bytes".into(),
            ));
        }
        let launches = self.launches(input, output, tokens)?;
        // SAFETY: the caller's promises.
        unsafe { self.library.run(&Stream::borrowed(&self.library.context, stream), &launches) }
    }

    /// Bytes allocated on the device.
    pub fn memory(&self) -> usize {
        self.allocations.bytes()
    }

    fn launches(&self, input: Address, output: Address, tokens: usize) -> Result<Vec<Launch>> {
        let input = Input::Rows { rows: input, gains: 0, epsilon: 0.0 };
        self.projector.launches(&self.matrix, input, Output::rows(output, self.matrix.rows, false), tokens)
    }
}
