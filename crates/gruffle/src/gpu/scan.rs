//! The selective scan of Mamba-1 and Mamba-2.

use std::ffi::c_void;
use std::fmt;

use gruffle_core::formats::check_finite;

use super::device::Gpu;
use crate::error::{Error, Result};

/// The sizes of a selective scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanShape {
    sizes: gruffle_core::Scan,
    rates_per_head: usize,
}

impl ScanShape {
    /// Each channel is a head of its own, and each element of its state has its own rate of decay.
    pub fn mamba1(channels: usize, state_size: usize) -> Self {
        Self { rates_per_head: state_size, ..Self::mamba2(channels, 1, state_size, 1) }
    }

    /// A head's channels share their time step and one rate. Head h reads group h / (heads / groups) of B and C.
    pub fn mamba2(heads: usize, head_size: usize, state_size: usize, groups: usize) -> Self {
        Self { sizes: gruffle_core::Scan { heads, head_size, state_size, groups }, rates_per_head: 1 }
    }

    fn check(&self) -> Result<()> {
        const MAX_CHANNELS: usize = 1 << 22;
        let gruffle_core::Scan { heads, head_size, state_size, groups } = self.sizes;
        let channels = heads.saturating_mul(head_size);
        let invalid = |why| Err(Error::Invalid(why));
        if !(1..=MAX_CHANNELS).contains(&channels) {
            invalid(format!("a scan has 1 to 2^22 channels, not {heads} heads of {head_size}"))
        } else if !(1..=256).contains(&state_size) {
            invalid(format!("a channel's state has 1 to 256 elements, not {state_size}"))
        } else if !heads.is_multiple_of(groups) {
            invalid(format!("{heads} heads do not make {groups} equal groups"))
        } else {
            Ok(())
        }
    }
}

/// A scan's weights in host memory.
#[derive(Clone, Debug)]
pub struct ScanWeights {
    shape: ScanShape,
    numbers: gruffle_core::ScanWeights<Vec<f32>>,
}

impl ScanWeights {
    /// `a` holds the rates of decay, none of them positive: channels x state size for Mamba-1, and one for each
    /// head for Mamba-2. `dt_bias` and `d` have a number for each head.
    pub fn new(shape: ScanShape, a: &[f32], dt_bias: &[f32], d: &[f32]) -> Result<Self> {
        shape.check()?;
        let heads = shape.sizes.heads;
        for (name, numbers, count) in
            [("a", a, heads * shape.rates_per_head), ("dt_bias", dt_bias, heads), ("d", d, heads)]
        {
            if numbers.len() != count {
                return Err(Error::Invalid(format!(
                    "this scan's `{name}` has {count} numbers, not {}",
                    numbers.len()
                )));
            }
            check_finite(numbers)
                .map_err(|_| Error::Invalid(format!("the scan's `{name}` holds NaN or infinity")))?;
        }
        if let Some(rate) = a.iter().find(|&&rate| rate > 0.0) {
            return Err(Error::Invalid(format!(
                "the scan's `a` holds {rate}, which is no decay: for a checkpoint's `A_log`, give -exp(A_log)"
            )));
        }
        Ok(Self {
            shape,
            numbers: gruffle_core::ScanWeights { a: a.into(), dt_bias: dt_bias.into(), d: d.into() },
        })
    }
}

/// The device addresses of a call's buffers: dense f32, aligned to 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanBuffers {
    /// Tokens x channels.
    pub x: u64,
    /// Tokens x heads: the time steps, before their bias and the softplus.
    pub dt: u64,
    /// Tokens x groups x state size.
    pub b: u64,
    /// Tokens x groups x state size.
    pub c: u64,
    /// Sequences x channels x state size, changed in place. A new sequence starts from zeros.
    pub states: u64,
    /// Tokens x channels.
    pub output: u64,
}

impl Gpu {
    /// Uploads the weights, compiles, and allocates for calls of up to `max_tokens` over all their sequences.
    pub fn scan(&self, weights: &ScanWeights, max_tokens: usize) -> Result<Scan> {
        let gruffle_core::ScanWeights { a, dt_bias, d } = &weights.numbers;
        let numbers = gruffle_core::ScanWeights::<&[f32]> { a, dt_bias, d };
        Ok(Scan(gruffle_gpu::standalone::Scan::new(&self.0, weights.shape.sizes, numbers, max_tokens)?))
    }
}

/// A selective scan on a GPU, ready to run.
pub struct Scan(gruffle_gpu::standalone::Scan);

impl Scan {
    /// Queues the scan on a stream, and returns at once. Each token takes each channel's state `h` one step on:
    ///
    /// ```text
    /// step = softplus(dt + dt_bias)
    /// h = h * exp(step * a) + step * x * b
    /// output = h . c + d * x
    /// ```
    ///
    /// `lengths` has the tokens of each sequence, which follow each other in the buffers. The call allocates
    /// nothing on the device and never waits, so a CUDA graph can capture it. The normalised squared error is
    /// below 1e-7 for Mamba-1 and 5e-7 for Mamba-2, and the same call gives the same bits.
    ///
    /// # Safety
    /// - `stream` is a `CUstream` of the device's primary context, or null for the default stream.
    /// - The buffers are that large, and stay valid until the work is done, as does `self`. Neither `states` nor
    ///   `output` overlaps another.
    /// - No earlier call of this scan is still running on another stream: they share scratch memory.
    pub unsafe fn launch(
        &mut self,
        buffers: ScanBuffers,
        lengths: &[usize],
        stream: *mut c_void,
    ) -> Result<()> {
        let ScanBuffers { x, dt, b, c, states, output } = buffers;
        let buffers = gruffle_gpu::standalone::ScanBuffers { inputs: [x, dt, b, c], states, output };
        // SAFETY: the caller's promises.
        Ok(unsafe { self.0.launch(buffers, lengths, stream) }?)
    }

    /// Bytes allocated on the device, for the weights and the scratch memory.
    pub fn memory(&self) -> usize {
        self.0.memory()
    }
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scan").field("memory", &self.memory()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_that_do_not_fit_their_shape_are_refused_with_the_cause() {
        let (first, second, two) = (ScanShape::mamba1(2, 4), ScanShape::mamba2(2, 8, 4, 2), [0.0; 2]);
        ScanWeights::new(first, &[-1.0; 8], &two, &two).unwrap();
        ScanWeights::new(second, &two, &two, &two).unwrap();
        let of_shape = |shape| ScanWeights::new(shape, &two, &two, &two);
        for (result, cause) in [
            (of_shape(first), "`a` has 8 numbers, not 2"),
            (of_shape(ScanShape::mamba2(2, 0, 4, 1)), "not 2 heads of 0"),
            (of_shape(ScanShape::mamba2(2, usize::MAX, 4, 1)), "2^22 channels"),
            (of_shape(ScanShape::mamba2(2, 8, 257, 1)), "not 257"),
            (of_shape(ScanShape::mamba2(2, 8, 4, 3)), "3 equal groups"),
            (of_shape(ScanShape::mamba2(2, 8, 4, 0)), "0 equal groups"),
            (ScanWeights::new(second, &two, &two, &[0.0; 16]), "`d` has 2 numbers, not 16"),
            (ScanWeights::new(second, &two, &[0.0, f32::NAN], &two), "`dt_bias` holds NaN"),
            (ScanWeights::new(second, &[-1.0, 0.5], &two, &two), "-exp(A_log)"),
        ] {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
