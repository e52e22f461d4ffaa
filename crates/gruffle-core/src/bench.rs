//! What the op benchmarks need of a back end, besides running programs.

use std::time::Duration;

use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::program::{Scan, ScanWeights};

/// A back end with the measurements that no program can make.
pub trait Bench: Backend {
    /// Times the selective scan as a standalone call. Returns `None` if the back end has no such call.
    fn time_scan(&self, _sample: &ScanSample) -> Option<Result<Duration>> {
        None
    }

    /// Times the fastest way to read so many bytes of the device's memory, which gives its bandwidth.
    fn time_read(&self, _bytes: usize) -> Result<Duration> {
        Err(Error::Unsupported(format!("only the CPU can time plain reads, not {}", self.describe())))
    }
}

/// The inputs and weights of one standalone call of the selective scan.
pub struct ScanSample {
    /// The scan's shape.
    pub shape: Scan,
    /// The number of tokens in each sequence.
    pub lengths: Vec<usize>,
    /// The rows of x, dt, B and C.
    pub inputs: [Vec<f32>; 4],
    /// The weights: Mamba-1's if a head has one channel, and else Mamba-2's.
    pub weights: ScanWeights<Vec<f32>>,
}
